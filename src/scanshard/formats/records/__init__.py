"""TFRecord framing and `tf.train.Example`, without TensorFlow."""
