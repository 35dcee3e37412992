"""A reward of one's own, as gsm8k_smollm2.yaml names it."""

import re


def number_first(response: str) -> float:
    """1 for a reply that opens with a number, falling to 0 when 50 characters come before the first."""
    digit = re.search(r"\d", response)
    return max(0.0, 1 - digit.start() / 50) if digit else 0.0
