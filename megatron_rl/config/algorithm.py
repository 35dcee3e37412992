"""The `algorithm` section: the advantage estimator, the policy loss, and the terms that are added to the loss."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from megatron_rl.config.section import Probability, Section

Aggregation = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
Preset = Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo", "rloo", "dppo", "sapo", "gmpo", "ppo", "distill"]

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0},
    "dr_grpo": {"advantage": "dr_grpo", "aggregation": "seq-mean-token-sum-norm"},
    "gspo": {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "seq-mean-token-mean"},
    "cispo": {"loss": "cispo"},
    "rloo": {"advantage": "rloo"},
    "dppo": {
        "loss": "dppo_tv",
        "clip_low": 0.15,
        "clip_high": 0.15,
        "advantage": "dr_grpo",
        "aggregation": "seq-mean-token-sum-norm",
    },
    "sapo": {"loss": "sapo", "aggregation": "seq-mean-token-mean"},
    "gmpo": {"loss": "gmpo", "clip_low": 0.4, "clip_high": 0.4, "aggregation": "seq-mean-token-mean"},
    "ppo": {"advantage": "gae"},
    "distill": {"advantage": "none", "teacher_coef": 1.0},
}
"""The keys that each `algorithm.preset` changes. `grpo` changes none, because the defaults are GRPO's."""
WHITENED = ("reinforce_pp_baseline", "gdpo", "gae")
"""The advantages that are whitened over all of a step's tokens."""
BUILT_IN = {
    "advantage": ("grpo", "dr_grpo", "rloo", "maxrl", *WHITENED, "none"),
    "loss": ("clip", "gspo", "cispo", "dppo_tv", "dppo_kl", "sapo", "gmpo"),
}
"""The names that `algorithm.advantage` and `algorithm.loss` take, besides a user's function."""


def with_preset(values: dict[str, Any]) -> dict[str, Any]:
    """Return the section's raw values, with its preset's values for the keys that are not set."""
    return PRESETS.get(str(values.get("preset")), {}) | values


class AlgorithmConfig(Section):
    """The RL objective. "The ratio" is a token's probability under the current policy over that under the old one."""

    preset: Preset = "grpo"
    """Sets the defaults of the other keys in this section to those of a published algorithm. A key that you set
    overrides the preset."""
    advantage: str = "grpo"
    """The estimator that turns a group's rewards into advantages. Use `grpo`, `dr_grpo`, `rloo`, `maxrl`,
    `reinforce_pp_baseline`, `gdpo`, `gae` or `none`, or name your own function as `file.py:name` or
    `module:name`."""
    loss: str = "clip"
    """The policy loss. Use `clip`, `gspo`, `cispo`, `dppo_tv`, `dppo_kl`, `sapo` or `gmpo`, or name your own function
    as `file.py:name` or `module:name`."""
    options: dict[str, Any] = Field(default={})
    """Keyword arguments for the loss function and the advantage function."""
    clip_low: NonNegativeFloat = 0.2
    """The ratio is clipped from below at `1 - clip_low`. DPPO and GMPO use this as their bound for tokens with a
    negative advantage."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio is clipped from above at `1 + clip_high`. DPPO and GMPO use this as their bound for tokens with a
    positive advantage."""
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    """The cap on the ratio for tokens with a negative advantage, as in dual-clip PPO. `null` turns the cap off."""
    old_policy: Literal["trainer", "rollout"] = "trainer"
    """Where the old log-probs in the ratio come from. `trainer` recomputes them. `rollout` uses those that the engine
    returned, which saves a forward pass for each update after a step's first."""
    off_policy_threshold: NonNegativeFloat | None = None
    """If a sequence's mean `old_logprobs - logprobs` is above this value, its tokens with a negative advantage get no
    policy loss. `null` turns this mask off."""
    top_entropy_quantile: Probability = 1.0
    """Only this fraction of a step's tokens, those with the highest entropy, get a policy loss. 1 trains on all
    tokens."""
    teacher_coef: NonNegativeFloat = 0.0
    """The weight of the KL divergence to the teacher, for on-policy distillation. 0 turns distillation off."""
    teacher_top_k: int = Field(default=0, ge=0, le=256)
    """The form of distillation. With 0, the reverse KL at each sampled token is subtracted from its advantage. With N
    above 0, the forward KL is added to the loss. It is taken over the teacher's N likeliest tokens, with all other
    tokens as one more class."""
    aggregation: Aggregation = "token-mean"
    """How the tokens' losses are averaged over a mini-batch, on all ranks together. The names are those of verl's
    `loss_agg_mode`."""
    norm_length: PositiveInt | None = None
    """The constant that `seq-mean-token-sum-norm` divides by. If unset, it is `rollout.max_new_tokens`."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL loss that keeps the policy near the reference model. With 0, the reference is loaded only if
    your own loss function asks for its log-probs."""
    kl_estimator: Literal["k1", "k2", "k3", "low_var_kl"] = "k3"
    """The estimator of that KL divergence. `low_var_kl` is verl's name for `k3`."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus, which is subtracted from the loss."""
    correction: Literal["none", "truncate", "mask", "score_centering"] = "none"
    """Importance sampling for the mismatch between trainer and engine. The policy loss is weighted by the trainer's
    probability over the engine's. `truncate` caps that weight (TIS), and `mask` sets it to zero outside a range.
    `score_centering` replaces the clipped loss, and also subtracts the gradient that the engine's samples have on
    average. If unset, it is `truncate` when `rollout.max_staleness` or `rollout.quantization` is set."""
    correction_level: Literal["token", "sequence"] = "token"
    """Whether each token has its own importance weight, or a sequence has the product of its tokens' weights."""
    correction_high: PositiveFloat = 2.0
    """The cap on the importance weight for `truncate`, and the top of the range for `mask`."""
    correction_low: NonNegativeFloat | None = None
    """The bottom of the range for `mask`. If unset, it is `1 / correction_high`."""
    centering_weight: Literal["none", "truncate", "mask"] = "truncate"
    """The importance weight that `score_centering` uses. `truncate` and `mask` are as for `algorithm.correction`, and
    `none` is a weight of 1."""
    centering_top_k: int = Field(default=8, gt=0, le=256)
    """For `score_centering`, the engine reports its N likeliest tokens at each position."""
    overlong_buffer: NonNegativeInt = 0
    """DAPO's length penalty. A response loses reward when it reaches into the last N tokens of
    `rollout.max_new_tokens`, and more the further it reaches. 0 turns the penalty off."""
    overlong_factor: NonNegativeFloat = 1.0
    """The length penalty of a response that uses all of `rollout.max_new_tokens`."""
    mask_truncated: bool = False
    """Give no loss to responses that were cut off by a limit. Their rewards still count in their group's baseline."""
    step_advantage: Literal["broadcast", "per_step"] = "broadcast"
    """How the turns of a multi-turn episode get their advantages. `broadcast` gives every turn the episode's advantage.
    `per_step` compares the discounted returns of a group's first turns, then those of its second turns, and so on."""
    discount: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The factor by which a later reward is discounted, also called gamma. With a critic it applies per sampled token,
    and with `step_advantage: per_step` per turn."""
    gae_lambda: Annotated[float, Field(ge=0, le=1)] | Literal["adaptive"] = 0.95
    """For `advantage: gae`, how much an advantage relies on the later rewards (1) rather than on the critic (0).
    `adaptive` is `1 - 1 / (gae_alpha * tokens)` for an episode with that many sampled tokens, and at least 0."""
    gae_alpha: PositiveFloat = 0.05
    """With `gae_lambda: adaptive`, the share of an episode's tokens that an advantage looks ahead over."""
    dynamic_sampling: bool = False
    """DAPO's dynamic sampling. Drop the groups whose responses all have the same outcome, and sample more prompts to
    replace them."""
    max_sampling_rounds: PositiveInt = 10
    """After N rounds of dynamic sampling, a step trains on the groups that it has."""

    @property
    def rollout_top_k(self) -> int:
        """How many of the engine's likeliest tokens the loss needs at each position."""
        return self.centering_top_k if self.correction == "score_centering" else 0

    @property
    def needs_whole_batch(self) -> bool:
        """Whether a group's gradient may depend on the step's other groups."""
        is_user_advantage = self.advantage not in BUILT_IN["advantage"]
        compares_groups = self.advantage in WHITENED or is_user_advantage
        return compares_groups or self.dynamic_sampling or self.top_entropy_quantile < 1

    @field_validator("advantage", "loss")
    @classmethod
    def _check_name(cls, name: str, info: ValidationInfo) -> str:
        built_in = BUILT_IN[str(info.field_name)]
        if ":" not in name and name not in built_in:
            choices = ", ".join(built_in)
            raise ValueError(f"should be one of {choices}, or file.py:name, or module:name (got {name!r:.60})")
        return name

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        if self.old_policy == "rollout" and self.correction != "none":
            raise ValueError("with old_policy=rollout the ratio already corrects for the engine; set correction=none")
        if self.correction == "score_centering" and self.correction_level == "sequence":
            raise ValueError("correction=score_centering weights each token by itself; set correction_level=token")
        if self.teacher_top_k and not self.teacher_coef:
            raise ValueError("teacher_top_k needs teacher_coef above 0, as in algorithm.preset=distill")
        return self

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, value: Any) -> Any:
        return with_preset(value) if isinstance(value, dict) else value
