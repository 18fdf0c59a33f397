"""Pixels: reading image formats and doing arithmetic on them. Knows nothing of datasets."""
