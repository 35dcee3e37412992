"""This package connects a trainer to an engine's process."""
