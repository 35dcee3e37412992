"""An entry of `eval.endpoints`: a model behind an OpenAI-compatible API, which `eval --models` uses as a baseline."""

from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from megatron_rl.config.section import Section


class EndpointConfig(Section):
    """A model behind an OpenAI-compatible chat API. `eval --models` takes its NAME, to use it as a baseline."""

    url: str = Field(pattern=r"^https?://[^/\s]")
    """The API's base URL, which usually ends in `/v1`."""
    model: str = Field(min_length=1)
    """The model's name at the endpoint."""
    key_variable: str | None = None
    """The environment variable that holds the API key. If unset, no key is sent."""
    concurrency: PositiveInt = 16
    """The most requests that are under way at once."""
    retries: NonNegativeInt = 5
    """How many times a request is repeated after a time-out, a rate limit or a server's error."""
    seconds: PositiveFloat = 600.0
    """The time limit of one request, in seconds."""
    options: dict[str, Any] = Field(default={})
    """More fields for each request, such as `reasoning_effort`. They replace ours, and `null` removes one."""
