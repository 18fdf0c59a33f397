"""RSNA's pulmonary embolism competition, with a second stage that labels whole exams."""
