"""Seeds the global random generators for a run, and restores them for the calling program afterwards."""

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

from scanshard.support.host import on_leaving

_KERAS_STATE = ("global_random_seed", "global_seed_generator")


def seed_generators(seed: int) -> None:
    """Keras's layers draw their own seeds from these, so a run cannot keep to generators of its own."""
    on_leaving(tf.random.set_seed, tf.compat.v1.random.get_seed(None)[0])
    for name in _KERAS_STATE:
        on_leaving(global_state.set_global_attribute, name, global_state.get_global_attribute(name))
    keras.utils.set_random_seed(seed)
