"""This package finds a final answer in a text, and compares it with a reference as the sort of thing that is."""
