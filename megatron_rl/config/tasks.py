"""These sections say what the model is asked to do: data, environments, rewards and the sandbox."""

import re
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

Auto = Literal["auto"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, about: ValidationInfo) -> Any:
        """One item is a list of one, `1e3` is a number, and `true` is none. `false` is 0, which turns most keys off."""
        kind = str(cls.model_fields[str(about.field_name)].annotation)
        if kind.startswith("list[") and isinstance(value, str | dict):
            return [value]
        if re.search(r"\b(int|float)\b", kind) and value is True:
            raise ValueError("should be a number (got true)")
        if (
            re.search(r"\bint\b", kind)
            and isinstance(value, str)
            and re.fullmatch(r"[\d_]+(\.\d*)?[eE]\+?\d\d?", value)
        ):
            return float(value)
        return value


class EnvConfig(Section):
    name: str = "single_turn"
    """`single_turn`, `double_check`, `tool_use`, `code_agent`, `file.py:name` or `module:name`."""
    options: dict[str, Any] = {}
    """Keyword arguments for the environment's function."""
    tools: list[str] = []
    """The functions that the model may call: `code_interpreter`, `zoom`, `file.py:name` or `module:name`."""
    max_turns: PositiveInt = 8
    """The model's replies in an episode."""
    max_turn_tokens: PositiveInt | None = None
    """The longest single reply; unset is all that is left of `rollout.max_new_tokens`."""
    max_seconds: PositiveFloat = 600.0
    """The time that an episode may take, not counting sampling and the sandbox."""
    max_tool_seconds: PositiveFloat = 60.0
    """The time that one tool call may take, not counting the sandbox."""
    max_reward_seconds: PositiveFloat = 120.0
    """The time that one call of your reward may take, not counting the sandbox. Past it the run saves and stops."""
    max_tool_chars: PositiveInt = 4096
    """A longer result of a tool loses its middle."""
    max_calls_per_turn: PositiveInt = 8
    """Further calls in one reply are not run."""
    images: bool = False
    """The environment shows images. Only needed where the data has none, and no tool's return type is an `Image`."""

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        if self.name == "tool_use" and not self.tools:
            raise ValueError("`tool_use` needs tools, as in env.tools=[code_interpreter]")
        return self


class RewardConfig(Section):
    name: str
    """`math`, `format`, `exact`, `similarity`, `retool`, `digits`, `code`, `file.py:name` or `module:name`."""
    weight: float = 1.0
    """The factor of this reward in the sum."""
    options: dict[str, Any] = {}
    """Keyword arguments for your reward's function."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class DataSetConfig(Section):
    train: str | None = None
    """As `data.train`."""
    eval: str | None = None
    """As `data.eval`."""
    weight: PositiveFloat = 1.0
    """Its share of the prompts is its weight over the sum of all weights, whatever its size."""
    prompt_key: str | None = None
    """Unset is `data.prompt_key`."""
    answer_key: str | None = None
    """Unset is `data.answer_key`."""
    image_key: str | Literal[False] | None = None
    """Unset is `data.image_key`."""
    system_prompt: str | None = None
    """Unset is `data.system_prompt`."""
    env: EnvConfig | None = None
    """Takes the place of the whole `env` section."""
    rewards: list[RewardConfig] | None = None
    """Takes the place of `rewards`."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.train is None and self.eval is None:
            raise ValueError("each set needs `train`, `eval` or both")
        return self


class DigitsConfig(Section):
    source: str | None = None
    """A folder of folders `0` to `9`, or a file or hub set with `image` and `label`. Unset is scikit-learn's digits."""
    counts: list[PositiveInt] = Field(default=[1, 2, 3], min_length=1)
    """How many digits an image holds; the rows take these in turn."""
    side: int = Field(default=64, ge=4, le=1024)
    """A digit's height and width, in pixels."""
    canvas: int | None = Field(default=None, le=8192)
    """Put the digits anywhere on an empty square with sides of so many pixels, to give `zoom` something to find."""
    question: str | None = None
    """The prompt's text. Unset asks for the answer in a box."""
    blank: bool = False
    """Show white images, as a control: a model can then only guess."""

    @model_validator(mode="after")
    def _check_room(self) -> Self:
        if self.canvas is not None and self.canvas < self.side * max(self.counts):
            raise ValueError(f"the canvas must be at least side x the largest count, {self.side * max(self.counts)}")
        return self


class DataConfig(Section):
    train: str | None = None
    """A file, a folder of files, a hub id (`name`, `name:split` or `name:subset:split`), or a `builtin:` set."""
    eval: str | None = None
    """The held-out set, in the same forms."""
    prompt_key: str | None = None
    """The column that holds the prompt, as text or messages. Found by its name when unset."""
    answer_key: str | None = None
    """The column that holds the answer; dots reach into nested columns. Found by its name when unset."""
    image_key: str | Literal[False] | None = None
    """The column that holds a row's image or images. Found by its name when unset; false is none."""
    system_prompt: str | None = None
    """A system message for rows that have none."""
    enable_thinking: bool | None = None
    """Passed to the chat template. Unset keeps the template's own default."""
    max_prompt_tokens: PositiveInt = 4096
    """The longest prompt, after the chat template."""
    overlong_prompts: Literal["error", "skip"] = "error"
    """What to do with a longer one. Prompts are never cut."""
    max_image_tokens: PositiveInt = 1024
    """A larger image is scaled down to this. One of Qwen3.5's tokens is 32 x 32 pixels."""
    min_image_tokens: PositiveInt | None = None
    """A smaller image is scaled up to this. Unset is the model's own least size, 64 for Qwen3.5."""
    max_image_pixels: int = Field(default=100_000_000, gt=0, le=170_000_000)
    """A larger image is an error, and is not decoded."""
    allow_image_urls: bool = False
    """Fetch the images that the data names by an http or https address."""
    digits: DigitsConfig = DigitsConfig()
    shuffle: bool = True
    """Draw the training rows in a new order each epoch."""
    mix: dict[str, DataSetConfig] = {}
    """Several sets by name, instead of `train` and `eval`. Each may have its own environment and rewards."""

    @field_validator("mix", mode="wrap")
    @classmethod
    def _name_the_set(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """A message names only the keys of the schema, and a set's name is not one."""
        try:
            return validate(value)
        except ValidationError as error:
            detail = error.errors()[0]
            if not detail["loc"] or detail["type"] == "extra_forbidden":
                raise
            problem = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise ValueError(f"{'.'.join(map(str, detail['loc']))}: {problem}") from None


class SandboxConfig(Section):
    kind: Literal["bubblewrap", "sandbox_fusion", "unsafe_no_isolation"] = "bubblewrap"
    """Where model-written code runs. `unsafe_no_isolation` gives it your files and your network."""
    url: str | None = Field(default=None, pattern=r"^https?://[^/\s]")
    """For `sandbox_fusion`: the server, such as `http://localhost:8080`."""
    seconds: PositiveFloat = 30.0
    """The time that one program may run."""
    memory_mb: int = Field(default=1024, ge=64)
    """The memory of each of a program's processes, in MiB."""
    max_processes: PositiveInt = 8
    """A program's processes and threads together. Only `bubblewrap` enforces it."""
    max_output_bytes: PositiveInt = 1 << 20
    """A program that prints more to stdout or to stderr is stopped."""
    concurrency: PositiveInt | Auto = "auto"
    """Programs that each rank runs at once. `auto` is its share of the cores, or 16 for a server."""
    retries: NonNegativeInt = 8
    """Further attempts, with growing pauses, when the sandbox itself fails. After the last, the run stops."""

    @model_validator(mode="after")
    def _check_url(self) -> Self:
        if (self.kind == "sandbox_fusion") != (self.url is not None):
            raise ValueError("sandbox.url and sandbox.kind=sandbox_fusion go together; set both or neither")
        return self
