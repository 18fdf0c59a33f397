"""Tokenises a record's stored text again, for a model that has another tokenizer than the dataset."""

from functools import lru_cache

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from scanshard.feeding.preprocessing import TextPreprocessing, TransformerText
from scanshard.sources.tokenizer import Encoder

_encoder_of = lru_cache(maxsize=4)(Encoder)  # a large vocabulary takes a second to load


def tokenised_again(text: tf.Tensor, form: TextPreprocessing, tokenizer: bytes) -> tf.Tensor:
    encoder, length = _encoder_of(tokenizer), form.max_tokens
    padding, most = (form.padding, length) if isinstance(form, TransformerText) else (0, None)

    def tokens(content: bytes) -> NDArray[np.int32]:
        found = encoder.encode(content.decode(), most)[:length]
        return np.array(found + [padding] * (length - len(found)), np.int32)

    return tf.ensure_shape(tf.numpy_function(tokens, [text], tf.int32, stateful=False), [length])
