"""The client of an OpenAI-compatible API, for judges and for endpoints that are evaluated."""

import functools

from megatron_rl.utils.shared_context import SharedContext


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
