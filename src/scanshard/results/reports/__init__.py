"""Writes the summaries in the console, and the self-contained HTML reports."""
