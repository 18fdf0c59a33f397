"""Whole slides: their formats, their scale, their tissue and their tiles."""
