"""Masks as labels: which classes they hold, and how 2-D images get theirs."""
