"""Batch prediction, submissions and their scores."""
