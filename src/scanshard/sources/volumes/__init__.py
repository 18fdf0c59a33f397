"""3-D scans, with masks or with labels from a table."""
