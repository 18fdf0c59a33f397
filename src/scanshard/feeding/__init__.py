"""Reads shards with `tf.data`, and turns their records into what a model takes."""
