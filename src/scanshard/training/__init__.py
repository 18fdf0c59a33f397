"""Reading shards with `tf.data`, and training Keras models on them.

Keras fixes its backend, and TensorFlow its devices, when first used. So `train` and `devices` import neither
until the options have been read, and the other modules are imported after that.
"""
