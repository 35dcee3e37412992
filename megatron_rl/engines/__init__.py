"""Inference engines: where they run, and how requests reach them."""
