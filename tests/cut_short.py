"""The second release's dataset in which stock TensorFlow stops early, and the pictures that it was made from."""

import hashlib

from PIL import Image

from tests.support import ROOT

STORED = ROOT / "tests/stored/version-2/cut-short"
OPTIONS = {"validation": 0.9}
SHARD = "validation-00000-108.tfrec.gz"


def write_pictures(folder):
    """Synthetic noise, from a hash and as BMP, so that no library's upgrade changes a byte of it."""
    for number in range(120):
        pixels = bytes(each // 2 for each in hashlib.shake_256(f"17 {number}".encode()).digest(3 * 30 * 38))
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGB", (30, 38), pixels).save(folder / f"{number % 2}/{number}.bmp")
    return folder
