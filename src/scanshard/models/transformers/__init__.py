"""Pretrained transformers in Hugging Face's format, built from Keras's own layers.

keras-hub is not used for them. It needs tensorflow-text, which cannot be installed beside tensorflow-tpu. It also loads
a ViT only at its own size, and resamples DINOv2's positions otherwise than `transformers` does.
"""
