"""The `data` section: where the rows come from, and how they become prompts."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from megatron_rl.config.section import Probability, Section
from megatron_rl.config.tasks import EnvConfig, RewardConfig
from megatron_rl.config.teacher import TeacherConfig


class DataSetConfig(Section):
    """One data set of `data.mix`. `NAME` is a name that you choose."""

    train: str | None = None
    """The set's training data, in any form that `data.train` takes."""
    eval: str | None = None
    """The set's held-out data, in any form that `data.eval` takes."""
    weight: PositiveFloat | Annotated[dict[NonNegativeInt, NonNegativeFloat], Field(min_length=1)] = 1.0
    """How often the set is drawn from. Its share of the prompts is its weight over the sum of all weights, whatever its
    size. A schedule such as `{1: 3, 100: 0}` gives the weight at those steps, and is linear between them."""
    prompt_key: str | None = None
    """The set's prompt column. If unset, it is `data.prompt_key`."""
    answer_key: str | None = None
    """The set's answer column. If unset, it is `data.answer_key`."""
    image_key: str | Literal[False] | None = None
    """The set's image column. If unset, it is `data.image_key`."""
    video_key: str | Literal[False] | None = None
    """The set's video column. If unset, it is `data.video_key`."""
    system_prompt: str | None = None
    """The set's system message. If unset, it is `data.system_prompt`."""
    env: EnvConfig | None = None
    """The set's environment. It has the keys of `env`, and replaces that whole section for this set."""
    rewards: list[RewardConfig] | None = None
    """The set's rewards. They are written like `rewards`, and replace that whole list for this set."""
    teacher: TeacherConfig | None = None
    """The set's teacher. It has the keys of `teacher`, and replaces that whole section for this set."""

    def weight_at(self, step: int) -> float:
        """Return the set's weight at `step`. A schedule is linear between its steps, and constant outside them."""
        if not isinstance(self.weight, dict):
            return self.weight
        schedule = self.weight
        previous_step = max((known for known in schedule if known <= step), default=min(schedule))
        next_step = min((known for known in schedule if known >= step), default=max(schedule))
        if previous_step == next_step:
            return schedule[previous_step]
        change = schedule[next_step] - schedule[previous_step]
        return schedule[previous_step] + change * (step - previous_step) / (next_step - previous_step)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.train is None and self.eval is None:
            raise ValueError("each set needs `train`, `eval` or both")
        return self


class DigitsConfig(Section):
    """The images of the built-in sets `builtin:read_digits` and `builtin:add_digits`."""

    source: str | None = None
    """Where the pictures of single digits come from: a folder with subfolders `0` to `9`, or a file or hub data set
    with the columns `image` and `label`. If unset, scikit-learn's digits are used."""
    counts: list[PositiveInt] = Field(default=[1, 2, 3], min_length=1)
    """How many digits an image shows. The rows cycle through this list."""
    side: int = Field(default=64, ge=4, le=1024)
    """The height and width of one digit, in pixels."""
    canvas: int | None = Field(default=None, le=8192)
    """Put the digits at a random position on an empty square of N x N pixels, so that the `zoom` tool has something to
    find."""
    question: str | None = None
    r"""The text of the prompt. If unset, the prompt asks for the answer in `\boxed{}`."""
    blank: bool = False
    """Show white images instead of digits. This is a control experiment, in which the model can only guess."""

    @model_validator(mode="after")
    def _check_canvas(self) -> Self:
        min_canvas = self.side * max(self.counts)
        if self.canvas is not None and self.canvas < min_canvas:
            raise ValueError(f"the canvas must be at least side x the largest count, {min_canvas}")
        return self


class DataConfig(Section):
    """Where the rows come from, and how they become prompts."""

    train: str | None = None
    """The training data: a file, a folder of files, a Hugging Face hub id (`name`, `name:split` or
    `name:subset:split`), or a `builtin:` set."""
    eval: str | None = None
    """The held-out data to evaluate on, in any form that `data.train` takes."""
    holdout: Annotated[int | float, Field(ge=0)] = 0
    """Take N rows out of `data.train` to evaluate on, instead of setting `data.eval`. A number below 1 is a fraction of
    the rows."""
    prompt_key: str | None = None
    """The column that holds the prompt, as text or as a list of messages. If unset, the usual column names are
    tried."""
    answer_key: str | None = None
    """The column that holds the reference answer. Use dots for a nested column, as in `reward_model.ground_truth`. If
    unset, the usual column names are tried."""
    image_key: str | Literal[False] | None = None
    """The column that holds a row's image or images. If unset, the usual column names are tried. `false` reads no
    images."""
    video_key: str | Literal[False] | None = None
    """The column that holds a row's video or videos. If unset, the usual column names are tried. `false` reads no
    videos."""
    ignore_columns: list[str] = Field(default=[])
    """Columns that are not part of the prompt although their names suggest it, such as `choices`. Rewards and
    environments can still read them."""
    system_prompt: str | None = None
    r"""The system message for rows that have none. If unset, it asks for the answer in `\boxed{}` when the `math`
    reward is used and the prompts ask for no format themselves. `null` adds no message."""
    enable_thinking: bool | None = None
    """Whether the model reasons before it answers. The value is passed to the chat template. If unset, the template's
    default applies."""
    chat_template: str | None = None
    """A Jinja file that replaces the model's chat template. It is exported with the model."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default={})
    """More variables for the chat template, such as `reasoning_effort`."""
    rendered_prompts: bool = False
    """Set this if a chat template has already been applied to the prompts. They are then tokenized as they are, with
    their special tokens."""
    max_prompt_tokens: PositiveInt = 4096
    """The most tokens that a prompt may have after the chat template is applied."""
    overlong_prompts: Literal["error", "skip"] = "error"
    """Whether a prompt over `data.max_prompt_tokens` is an error or is skipped. Prompts are never truncated."""
    max_image_tokens: PositiveInt = 1024
    """An image that would take more than N tokens is scaled down. In Qwen3.5 a token covers 32 x 32 pixels."""
    min_image_tokens: PositiveInt | None = None
    """An image that would take fewer than N tokens is scaled up. If unset, it is the model's minimum, which is 64 for
    Qwen3.5."""
    max_image_pixels: int = Field(default=100_000_000, gt=0, le=170_000_000)
    """An image or a video's frame of more than N pixels is an error, and is not decoded."""
    video_fps: float = Field(default=2.0, gt=0, le=1000)
    """Take N frames per second from a video file. The frames of a list are all taken, and count as N per second."""
    max_video_frames: PositiveInt = 64
    """From a video that would give more than N frames, N evenly spaced ones are taken."""
    max_video_tokens: PositiveInt = 2048
    """A video whose frames would take more than N tokens is scaled down. In Qwen3.5 a token covers 32 x 32 pixels of
    two frames. The timestamps between the frames are not counted."""
    max_video_seconds: PositiveInt = 3600
    """A video file that is longer than N seconds is an error, and is not decoded."""
    max_video_bytes: PositiveInt = 1 << 31
    """A video file of more than N bytes is an error, and is not opened."""
    allow_image_urls: bool = False
    """Download the images and videos that the data gives as http or https URLs."""
    digits: DigitsConfig = DigitsConfig()
    shuffle: bool = True
    """Shuffle the training rows in every epoch."""
    keep_solved: Probability = 1.0
    """The probability of using a row again if every episode of its latest group was correct. Below 1, fewer rollouts
    are spent on rows that the model has mastered."""
    keep_unsolved: Probability = 1.0
    """The probability of using a row again if no episode of its latest group was correct."""
    mix: dict[str, DataSetConfig] = Field(default={})
    """Several data sets by name, instead of `data.train` and `data.eval`. Each may have its own environment, rewards
    and teacher."""

    @property
    def template_variables(self) -> dict[str, Any]:
        """The variables that the chat template gets: `chat_template_kwargs`, and `enable_thinking` if that is set."""
        variables: dict[str, Any] = dict(self.chat_template_kwargs)
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        return variables

    @model_validator(mode="after")
    def _check_template_keys(self) -> Self:
        in_kwargs = self.chat_template_kwargs.get("enable_thinking", self.enable_thinking)
        if in_kwargs is not None and not isinstance(in_kwargs, bool):
            raise ValueError(f"chat_template_kwargs.enable_thinking should be true or false (got {in_kwargs!r})")
        if self.enable_thinking is not None and in_kwargs != self.enable_thinking:
            raise ValueError("enable_thinking and chat_template_kwargs.enable_thinking disagree; set only one")
        if self.rendered_prompts and self.system_prompt:
            raise ValueError("system_prompt cannot be added to rendered_prompts; remove one")
        return self

    @field_validator("holdout")
    @classmethod
    def _check_holdout(cls, value: float) -> float:
        if value < 1:
            return value
        if not float(value).is_integer():
            raise ValueError(f"should be a whole number of rows, or a share below 1 (got {value})")
        return int(value)

    @field_validator("mix", mode="wrap")
    @classmethod
    def _check_mix(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Validate the sets, and put the set's name into the message of an error.

        `loading` shows only the keys of the schema in an error's location, and a set's name is not one of them.
        """
        try:
            sets = validate(value)
        except ValidationError as error:
            detail = error.errors()[0]
            if not detail["loc"] or detail["type"] == "extra_forbidden":
                raise
            problem = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
            key = ".".join(part for part in map(str, detail["loc"]) if not _is_type_name(part))
            raise ValueError(f"{key}: {problem}") from None
        _check_weights([data_set for data_set in sets.values() if data_set.train])
        return sets


def _is_type_name(part: str) -> bool:
    """Return whether a part of an error's location is a type, such as `list[str]`. pydantic adds one for a union."""
    return "[" in part or part.endswith("constrained-float")


def _check_weights(training_sets: list[DataSetConfig]) -> None:
    """Refuse weight schedules that leave a step without any data."""
    scheduled_steps: list[int] = []
    for data_set in training_sets:
        if isinstance(data_set.weight, dict):
            scheduled_steps.extend(data_set.weight)
    for step in sorted(scheduled_steps):
        if not any(data_set.weight_at(step) for data_set in training_sets):
            raise ValueError(f"every set's weight is 0 at step {step}; give one of them a weight above 0")
