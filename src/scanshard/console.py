"""Pipelines compiled by the first release import these two names from here."""

from scanshard.support.console import log, reporting_errors

__all__ = ["log", "reporting_errors"]
