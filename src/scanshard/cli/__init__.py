"""The `scanshard` command."""

from scanshard.cli.commands import app
from scanshard.console import reporting_errors


def main() -> None:
    with reporting_errors():
        app(prog_name="scanshard")
