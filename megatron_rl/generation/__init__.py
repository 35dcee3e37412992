"""Sampling a data set into a file without a trainer: the parts of the commands `generate` and `eval`."""
