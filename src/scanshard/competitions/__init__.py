"""The rules of the competitions: their submissions and their metrics."""
