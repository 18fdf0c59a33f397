"""Writes predictions as files, and scores such files."""
