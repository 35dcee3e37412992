"""This package is the command line, with the commands that are more than a call into another package."""

from megatron_rl.cli.commands import app, main

__all__ = ["app", "main"]
