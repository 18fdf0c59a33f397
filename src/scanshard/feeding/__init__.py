"""Turns the records of shards into what a model takes, in NumPy and in `tf.data`, with an adapter for each field."""
