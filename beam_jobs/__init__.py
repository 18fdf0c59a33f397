"""The Beam pipelines and their options. This is the only package that imports Beam, and it does so late."""
