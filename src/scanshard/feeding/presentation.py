"""Turns stored values into what the network sees. This part of preprocessing runs on the device."""

from typing import Any


def present(inputs: dict[str, Any], ops: Any) -> Any:
    """Window the pixels into 0..1. `ops` is `keras.ops` on a device, and `tf` inside `tf.data`."""
    for name in inputs.keys() & {"tokens", "seen"}:  # the host has done all that these need
        return inputs[name]
    values, window = ops.cast(inputs["pixels"], "float32"), inputs["window"]
    if (copies := window.shape[-2] // values.shape[-1]) > 1:
        values = ops.repeat(values, copies, axis=-1)
    low, high = window[..., None, None, :, 0], window[..., None, None, :, 1]
    return ops.minimum(ops.maximum((values - low) / (high - low), 0.0), 1.0)
