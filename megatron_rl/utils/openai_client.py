"""The client of an OpenAI-compatible API and its errors, for judges and for endpoints that are evaluated."""

import functools

from megatron_rl.utils.masking import HIDDEN, without_url_secrets
from megatron_rl.utils.shared_context import SharedContext

PERMANENT_STATUSES = (401, 402, 403, 404, 405)
"""The HTTP statuses that every further request would get too."""
PERMANENT_CODES = (
    "billing_hard_limit_reached",
    "billing_not_active",
    "insufficient_quota",
    "model_not_found",
    "unknown_parameter",
    "unsupported_parameter",
    "unsupported_value",
)
"""OpenAI's codes for errors that every further request would get too, although their status is 400 or 429."""
BAD_REQUEST_STATUSES = (400, 422)
"""The statuses with which an endpoint refuses the content of one request."""


def shared_client(url: str | None, *, key: str, retries: int, seconds: float) -> SharedContext:
    """Return a client that opens on first use. `key` may be empty, and `seconds` limits each request.

    It retries time-outs, 429 and 5xx, after the pause that Retry-After asks for.
    """
    import openai  # It takes most of a second to import.

    # Without a key of ours, the client would send OPENAI_API_KEY to whichever host the URL names.
    make_client = functools.partial(
        openai.AsyncOpenAI, api_key=key or "none", base_url=url, max_retries=retries, timeout=seconds
    )
    return SharedContext(make_client)


def is_permanent(error: Exception) -> bool:
    """Return whether every further request would fail in the same way."""
    codes = (getattr(error, "code", None), getattr(error, "type", None))
    return getattr(error, "status_code", None) in PERMANENT_STATUSES or any(code in PERMANENT_CODES for code in codes)


def is_bad_request(error: Exception) -> bool:
    """Return whether the endpoint refused what this request holds."""
    return getattr(error, "status_code", None) in BAD_REQUEST_STATUSES


def describe_error(error: Exception, key: str) -> str:
    """Return the error's type and message, shortened, and without the API key or a URL's secrets."""
    cause = f"{type(error).__name__}: {error}"
    if key:
        cause = cause.replace(key, HIDDEN)
    return without_url_secrets(cause[:5000])[:500]
