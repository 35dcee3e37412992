"""This package sets up a process: its device and rank, and the libraries that it can use."""
