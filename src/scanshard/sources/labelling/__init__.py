"""Gives inputs their labels, groups and splits, from a table or from their folders."""
