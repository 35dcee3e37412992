"""The sections that define the model's task: `env`, `rewards` and `sandbox`."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from megatron_rl.config.section import Auto, Section
from model_bridges.errors import UserError


class GatewayConfig(Section):
    """The HTTP server on each rank through which an agent program calls the model."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address that the gateway listens on, with a free port. Any address but loopback lets other machines reach
    it."""
    max_body_bytes: PositiveInt = 1 << 25
    """A request of more than N bytes is refused with HTTP status 413."""
    max_requests: PositiveInt = 32
    """The most requests that one episode may have in progress at once. Another one is refused with HTTP status 429."""
    allow_image_urls: bool = False
    """Download the images that a request gives as http or https URLs. Note that the model may have chosen the URL."""


class EnvConfig(Section):
    """The environment, which runs an episode: it prompts the model, calls tools and decides when to stop."""

    name: str = "single_turn"
    """The environment. Use `single_turn`, `double_check`, `tool_use`, `code_agent`, `agent`, `verifiers` or `openenv`,
    or name your own function as `file.py:name`."""
    options: dict[str, Any] = Field(default={})
    """Keyword arguments for the environment's function."""
    tools: list[str] = Field(default=[])
    """The tools that the model may call. Each is `code_interpreter`, `zoom`, your own function as `file.py:name` or
    `module:name`, or an MCP server as `mcp:URL` or `mcp:COMMAND`."""
    pass_variables: list[str] = Field(default=[])
    """Agent programs and MCP commands do not inherit the environment variables that hold the run's secrets. List those
    that they should get anyway, such as `HF_TOKEN`."""
    max_turns: PositiveInt = 8
    """The most replies that the model may give in one episode."""
    max_turn_tokens: PositiveInt | None = None
    """The most tokens in a single reply. If unset, a reply may use all that is left of `rollout.max_new_tokens`."""
    max_seconds: PositiveFloat = 600.0
    """The time limit of an episode, in seconds. Time spent on sampling or in the sandbox does not count."""
    max_tool_seconds: PositiveFloat = 60.0
    """The time limit of one tool call, in seconds. Time spent in the sandbox does not count."""
    max_reward_seconds: PositiveFloat = 120.0
    """The time limit of one call of your reward function, in seconds. Time spent in the sandbox does not count. If a
    call takes longer, the run saves a checkpoint and stops."""
    max_tool_chars: PositiveInt = 4096
    """A tool result of more than N characters is shortened by cutting out its middle."""
    max_calls_per_turn: PositiveInt = 8
    """Only the first N tool calls in a reply are run."""
    images: bool = False
    """Set this if the environment shows images or videos to the model. You need it only if the data has none and no
    tool's return type is `Image`."""
    max_crashes: PositiveInt = 32
    """Save a checkpoint and stop when N of a rank's last 2N episodes crashed before any reply, or when all 2N
    crashed."""
    gateway: GatewayConfig = GatewayConfig()

    @property
    def turn_limit(self) -> int:
        """The most replies that an episode of this environment can have."""
        return 1 if self.name == "single_turn" else self.max_turns

    @property
    def prompt_is_the_task(self) -> bool:
        """Whether the model gets a row's messages unchanged. Other environments may build a different prompt."""
        return self.name in ("single_turn", "double_check", "tool_use", "code_agent")

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if self.name == "tool_use" and not self.tools:
            raise ValueError("`tool_use` needs tools, as in env.tools=[code_interpreter]")
        return self


class RewardConfig(Section):
    """The keys of one item in the `rewards` list."""

    name: str
    """The reward function. Use a built-in one, such as `math`, `code` or `judge`, or name your own as `file.py:name` or
    `module:name`."""
    weight: float = 1.0
    """The weight of this reward in the sum of all rewards."""
    options: dict[str, Any] = Field(default={})
    """Keyword arguments for your reward function, or the settings of the built-in `judge` and `reward_model`."""
    workers: int = Field(default=1, gt=0, le=1024)
    """The number of worker processes per rank that run a reward function that is not `async`."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        """Accept `math` as short for `{name: math}`."""
        return {"name": value} if isinstance(value, str) else value


def rewards_by_part(rewards: Sequence[RewardConfig]) -> dict[str, RewardConfig]:
    """Return the rewards by the names that their values have in `reward_parts`. A repeated name gets its position."""
    by_part: dict[str, RewardConfig] = {}
    for position, reward in enumerate(rewards, 1):
        name = reward.name.rpartition(":")[2]
        if name in by_part:
            name = f"{name}_{position}"
        by_part[name] = reward
    return by_part


class SandboxConfig(Section):
    """The sandbox, which runs the code that the model writes."""

    kind: Literal["bubblewrap", "sandbox_fusion", "unsafe_no_isolation"] = "bubblewrap"
    """The kind of sandbox. `bubblewrap` isolates the code on this machine, and `sandbox_fusion` sends it to a
    SandboxFusion server. `unsafe_no_isolation` gives the code access to your files and your network."""
    url: str | None = Field(default=None, pattern=r"^https?://[^/\s]")
    """For `sandbox_fusion`, the server's URL, such as `http://localhost:8080`."""
    seconds: PositiveFloat = 30.0
    """The time limit of one program, in seconds."""
    memory_mb: int = Field(default=1024, ge=64)
    """The memory limit of each of a program's processes, in MiB."""
    max_processes: PositiveInt = 8
    """The most processes and threads that a program may have in total. Only `bubblewrap` enforces this."""
    max_output_bytes: PositiveInt = 1 << 20
    """A program that prints more than N bytes to stdout or to stderr is stopped."""
    concurrency: PositiveInt | Auto = "auto"
    """The number of programs that each rank runs at once. `auto` is the rank's share of the CPU cores, or 16 with
    `sandbox_fusion`."""
    retries: NonNegativeInt = 8
    """How many times a program is retried, with growing pauses, when the sandbox itself fails. If the last retry fails
    too, the run stops."""

    @model_validator(mode="after")
    def _check_url(self) -> Self:
        if (self.kind == "sandbox_fusion") != (self.url is not None):
            raise ValueError("sandbox.url and sandbox.kind=sandbox_fusion go together; set both or neither")
        return self


def read_options[T: Section](schema: type[T], options: dict[str, Any], title: str) -> T:
    """Validate the `options` of a built-in environment or reward. An error begins with `title`, which names it."""
    try:
        return schema.model_validate(options)
    except ValidationError as error:
        problems = "; ".join(f"`{detail['loc'][0]}`: {detail['msg']}" for detail in error.errors())
        raise UserError(
            f"{title} does not fit its `options`: {problems}. It takes {', '.join(schema.model_fields)}."
        ) from None
