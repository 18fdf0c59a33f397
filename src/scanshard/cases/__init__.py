"""The case table: all guessing, pairing, grouping and splitting."""
