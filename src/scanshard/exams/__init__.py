"""RSNA's second stage: a recurrent network over each exam's slices, for the exam labels."""
