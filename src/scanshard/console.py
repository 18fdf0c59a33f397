"""Pipelines compiled by the first release import these two names from here."""

from scanshard.commands.ending import reporting_errors
from scanshard.support.console import log

__all__ = ["log", "reporting_errors"]
