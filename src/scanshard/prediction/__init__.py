"""Runs models over a dataset or over raw input, and keeps each record's outputs."""
