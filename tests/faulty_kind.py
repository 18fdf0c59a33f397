"""A kind of data whose files say how to misbehave."""

import os
import signal
import time
from pathlib import Path

from scanshard.sources.base import Catalog, Item, Record


class Faulty:
    def __init__(self, root, options):
        self.root = Path(root)

    def catalog(self, files, probe):
        return Catalog([Item(file.path, file.path, split="test", weight=file.size) for file in files])

    def read(self, item):
        content = (self.root / item.path).read_bytes()
        time.sleep(float(os.environ.get("FAULTY_PAUSE", 0)))
        if content == b"crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if content == b"raise":
            raise ZeroDivisionError("a bug")
        yield Record(item.path, {"content": content})
