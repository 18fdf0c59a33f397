"""The `scanshard` command."""

import gc

from scanshard.cli.commands import app
from scanshard.commands.ending import reporting_errors


def main() -> None:
    try:
        with reporting_errors():
            app(prog_name="scanshard")
    finally:
        gc.freeze()  # or Python spends most of a second on Beam's and TensorFlow's objects before it exits
