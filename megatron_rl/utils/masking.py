"""Mask secrets in text that is about to be logged, stored or shown to the model."""

import functools
import os
import re

HIDDEN = "(hidden)"
SHORTEST_IN_ERRORS = 6
"""The shortest secret that is masked in an error.

Shorter values, such as `EMPTY` or `none`, are placeholders, and masking them would garble a message.
"""
SHORTEST_IN_CONTENT = 12
"""The shortest secret that is masked in text that is scored or trained on.

It must be too long to be an ordinary word, such as `postgres`.
"""

_SURELY_SECRET = re.compile(r"api_?key|secret|passw(or)?d|passphrase|credential|authorization", re.IGNORECASE)
"""Matches a name that always holds a secret, such as `OPENAI_API_KEY` or `db_password`."""
_PROBABLY_SECRET = re.compile(r"(token|(^|_)(key|pass|auth|pat))(_?\d+)?$", re.IGNORECASE)
"""Matches a name that often holds one, such as `HF_TOKEN` or `judge_key_2`, but also `answer_key`."""
_NAMES_A_LOCATION = re.compile(r"_(path|file|dir|var|variable)$", re.IGNORECASE)
"""Matches a name that only says where a secret is kept, such as `HF_TOKEN_PATH`."""
_BEARER = re.compile(r"(?<=Bearer )[\w.~+/=-]{8,}")
"""Matches the token in `Authorization: Bearer abcd1234`."""
_EPISODE_KEY = re.compile(r"sk-episode-[0-9a-f]+")
"""Matches the API key that the gateway gives an episode, such as `sk-episode-3f9a`."""
_URL_USER = re.compile(r"(?<=://)[^/\s]{1,5000}@")
"""Matches `me:password@` in `https://me:password@host/path`."""
_URL_QUERY = re.compile(r"(://[^\s?#]{1,500}[?#])[^\s'\"]+")
"""Matches a URL with a query or fragment, and captures its start: `://host/path?` in `https://host/path?k=1`."""
_QUERY_PARAMETER = re.compile(r"([?&])([\w.-]{1,100})=[^\s&'\"]+")
"""Matches one parameter of a query, and captures its separator and name: `&` and `key` in `&key=abc`."""

_noted_values: set[str] = set()
_noted_variables: set[str] = set()


# Each text that is masked asks this about every environment variable.
@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Return whether a variable, flag or key of this name holds a secret. `HF_TOKEN_PATH` and `max_tokens` do not."""
    name = name.replace("-", "_")
    if _NAMES_A_LOCATION.search(name):
        return False
    return bool(_SURELY_SECRET.search(name) or _PROBABLY_SECRET.search(name))


def note_setting(name: str, value: str) -> None:
    """Mask a setting's value from now on, if it is a secret."""
    # Settings such as `answer_key: ground_truth` and `end_token: </answer>` hold words, which the model may write too.
    # A generated key has digits.
    has_digit = any(character.isdigit() for character in value)
    is_surely_secret = _SURELY_SECRET.search(name.replace("-", "_"))
    if is_secret_name(name) and (has_digit or is_surely_secret):
        _noted_values.add(value)


def note_variable(name: str) -> None:
    """Treat this environment variable as one of the run's secrets, whatever its name suggests."""
    _noted_variables.add(name)


def noted_variables() -> frozenset[str]:
    """Return the names that were passed to `note_variable`."""
    return frozenset(_noted_variables)


def mask_error(text: str) -> str:
    """Mask an error message or a program's stderr: known secrets, and whatever in a URL may be one."""
    text = _mask_known_secrets(text, min_length=SHORTEST_IN_ERRORS)
    return without_url_secrets(_BEARER.sub(HIDDEN, text))


def mask_content(text: str) -> str:
    """Mask known secrets in text that the model reads or a reward scores. URLs stay, since one may be the answer."""
    return _mask_known_secrets(text, min_length=SHORTEST_IN_CONTENT)


def without_url_secrets(text: str) -> str:
    """Hide the user, password and query of each URL in `text`. Hosts and paths stay."""
    text = _URL_USER.sub(f"{HIDDEN}@", text)
    text = _URL_QUERY.sub(rf"\1{HIDDEN}", text)
    # HTTP libraries also quote a path without its host, and a data source may have settings in this form.
    return _QUERY_PARAMETER.sub(_hide_if_secret, text)


def _hide_if_secret(parameter: re.Match[str]) -> str:
    separator, name = parameter.groups()
    return f"{separator}{name}={HIDDEN}" if is_secret_name(name) else parameter[0]


def _mask_known_secrets(text: str, *, min_length: int) -> str:
    """Hide the values of secret settings and environment variables, and every episode's API key."""
    names = [name for name in os.environ if name in _noted_variables or is_secret_name(name)]
    values = _noted_values | {os.environ[name].strip() for name in names}
    # Longest first, since one secret may contain another.
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= min_length:
            text = text.replace(value, HIDDEN)
    return _EPISODE_KEY.sub(HIDDEN, text)
