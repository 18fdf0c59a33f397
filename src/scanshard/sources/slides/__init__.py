"""The kind `slides`: whole slides of any scanner, with their annotations or a label for each."""
