"""A process's set-up: its device and rank, and the libraries that it can use."""
