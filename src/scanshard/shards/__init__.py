"""The dataset format: planning, writing, reading and verifying shards. Knows neither Beam nor TensorFlow."""
