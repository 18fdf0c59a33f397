"""Trains Keras models on a dataset, and owns the files in a model's folder.

Keras fixes its backend, and TensorFlow its devices, when it is first used. So `plan` and `devices` import neither,
and the modules that do are imported only after `devices.start`.
"""
