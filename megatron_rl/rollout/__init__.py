"""Engines: tokens in, tokens out, each in a process of its own."""
