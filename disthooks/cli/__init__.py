"""The command line."""

from disthooks.cli.commands import main

__all__ = ["main"]
