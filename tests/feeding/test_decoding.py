"""TensorFlow's decoder of each field gives what the field's own NumPy decoder does."""

import imagecodecs
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from scanshard.feeding.images import ImagePreprocessing
from scanshard.feeding.stored import Stored
from scanshard.feeding.texts import TextPreprocessing
from scanshard.fields.classes import Class
from scanshard.fields.image import Image
from scanshard.fields.labels import Labels
from scanshard.fields.mask import Mask, stored_mask
from scanshard.fields.numbers import Numbers
from scanshard.fields.tokens import Tokens
from scanshard.formats.packing import Rescaled
from scanshard.formats.records.example import decode_example, encode_example

DTYPES = ["uint8", "int8", "uint16", "int16", "int32", "uint32", "float32", "float64"]
LABELS = st.one_of(
    st.tuples(st.just(Class(names=["a", "b", "c"])), st.none() | st.integers(0, 2)),
    st.tuples(
        st.just(Labels(names=["a", "b"])),
        st.none() | st.lists(st.sampled_from([0.0, 1.0, np.nan]), min_size=2, max_size=2),
    ),
    st.tuples(st.just(Numbers(names=["a"])), st.none() | st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=1)),
)


@settings(max_examples=60)
@given(
    st.integers(0, 999),
    st.sampled_from([*DTYPES, "jpeg"]),
    st.integers(1, 35),
    st.integers(1, 35),
    st.sampled_from([1, 3]),
    st.booleans(),
    st.sampled_from([None, "raw", "packed", "jpeg"]),
    st.booleans(),
)
def test_images_and_masks(seed, dtype, height, width, channels, has_mask, encoding, is_only_shape):
    random, shape = np.random.default_rng(seed), (height, width, channels)
    pixels = random.integers(-30_000 * (dtype[0] in "if"), 30_000, shape).astype(dtype.replace("jpeg", "uint8"))
    jpeg = imagecodecs.jpeg8_encode(pixels, 95, subsampling="444") if dtype == "jpeg" else None
    mask = random.integers(0, 2, (height, width))
    original = Rescaled(pixels.astype("i2"), 0.3, -7.1) if dtype == "float64" else None
    pixels = pixels * 0.3 - 7.1 if original else pixels
    image = Image.encode(pixels, jpeg)[0]
    image |= Image.in_encoding(image, encoding, 90, original) if encoding else {}
    record = encode_example({"id": "x"} | image | Mask.encode(mask if has_mask else None)[0])
    form = ImagePreprocessing(
        height=height, width=width, planes=channels, colour=channels == 3, windows=[], channels=channels
    )
    forms = frozenset([(image["encoding"], image["dtype"]), ("raw", image["dtype"])])
    found = form.tensors(record, Stored(forms, frozenset([shape]) if is_only_shape else None, target=Mask()))
    ours = Image().decode(decode_example(record))
    np.testing.assert_array_equal(found["inputs"]["pixels"], ours.astype(found["inputs"]["pixels"].numpy().dtype))
    assert jpeg or image["encoding"] == "jpeg" or (ours == pixels).all()
    np.testing.assert_array_equal(found["mask"], stored_mask(decode_example(record)))
    np.testing.assert_array_equal(found["mask"][..., 0], mask * has_mask)


@given(st.lists(st.integers(1, 120_000), max_size=9), st.integers(1, 8), LABELS)
def test_tokens_and_labels(tokens, length, labelled):
    (target, label), field = labelled, Tokens(length=length)
    record = encode_example({"id": "x"} | field.encode("text", tokens)[0] | ({} if label is None else {"label": label}))
    form = TextPreprocessing(max_tokens=length, vocabulary=120_001, tokenizer_crc32c=0)
    found = form.tensors(record, Stored(frozenset(), frozenset(), target=target))
    np.testing.assert_array_equal(found["inputs"]["tokens"], field.decode(decode_example(record)), strict=True)
    np.testing.assert_array_equal(found["label"], target.label_in(decode_example(record)), strict=True)
    np.testing.assert_allclose(found["label"], target.stacked([label])[0], rtol=1e-6, atol=1e-30)
