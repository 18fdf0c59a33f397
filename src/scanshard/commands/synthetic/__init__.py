"""Synthetic data in the competitions' layouts, for the demo, the tests and the benchmarks."""
