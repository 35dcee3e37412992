"""Read in the diagnosis's words, and not in what its advice declares, which way it tells the user to go."""

import re

_RAISE = r"\b(raise|set) (\S+ or )?"
_LOWER = r"\blower (\S+ or )?"
_EXPLORATION = r"(algorithm\.entropy_coef|algorithm\.clip_high|rollout\.temperature)"
PHRASES = {
    "learning rate": {"more": _RAISE + r"optimizer\.lr", "less": _LOWER + r"optimizer\.lr"},
    "exploration": {"more": _RAISE + _EXPLORATION, "less": _LOWER + _EXPLORATION},
    "KL loss": {"more": _RAISE + r"algorithm\.kl_coef", "less": _LOWER + r"algorithm\.kl_coef"},
    "length": {"more": _RAISE + r"rollout\.max_new_tokens", "less": _LOWER + r"rollout\.max_new_tokens"},
    "difficulty": {"more": r"harder data", "less": r"easier data"},
    "steps": {"more": r"train longer", "less": r"fewer (steps|epochs)"},
}


def directions(text):
    """Return for each quantity whether the text asks for `more` of it, for `less`, for both or for neither."""
    return {
        quantity: {way for way, pattern in patterns.items() if re.search(pattern, text, re.IGNORECASE)}
        for quantity, patterns in PHRASES.items()
    }


def assert_consistent(text, context=None):
    assert all(len(ways) <= 1 for ways in directions(text).values()), (context, text)


def assert_console_is_consistent(lines, context=None):
    """A line may ask for the opposite of an earlier one only if it says that it replaces that."""
    standing = {}
    for line in lines:
        assert_consistent(line, context)
        for quantity, ways in directions(line).items():
            if ways:
                assert standing.get(quantity, ways) == ways or "This replaces the advice" in line, (context, lines)
                standing[quantity] = ways
