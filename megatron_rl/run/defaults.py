"""This module fills in the keys whose right default depends on the model and on the mode of training.

A key that the user has set is never changed. A resumed run takes the others from its own config.yaml, so it goes on
with the values that it ran with, whatever today's defaults are.
"""

import functools
import logging
from collections.abc import Mapping
from typing import Any, Literal

import torch

from megatron_rl.checkpoint.reader import saved_steps
from megatron_rl.config import Config
from megatron_rl.config.keys import value_of, with_values
from megatron_rl.config.loading import load_config
from megatron_rl.run import lora
from megatron_rl.run.starting import without_weights
from megatron_rl.run.thinking import is_thinking
from model_bridges.architecture import Architecture
from model_bridges.errors import UserError
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.runtime import distributed

NEW_TOKENS = 4096
NEW_TOKENS_WITH_THINKING = 16384
LEARNING_RATES = {
    "RL": 1e-6,
    "RL with LoRA": 5e-5,
    "SFT": 1e-5,
    "SFT with LoRA": 1e-4,
    "DPO": 1e-6,
    "DPO with LoRA": 1e-5,
    "a reward model": 1e-5,
    "a reward model with LoRA": 1e-4,
}
CRITIC_LR_WITH_LORA = 1e-4
METHODS = {"train": "RL", "sft": "SFT", "dpo": "DPO", "reward-model": "a reward model"}
"""How messages name what each command trains."""
PAIR_COMMANDS = ("dpo", "reward-model")
"""The commands that train on preference pairs."""
THINKING_SAMPLING = {"eval.temperature": 0.6, "eval.top_p": 0.95, "eval.top_k": 20}
"""What Qwen recommends for precise tasks with thinking on. Greedy decoding makes such a model repeat itself."""
KEPT_ON_RESUME = (
    "rollout.max_new_tokens",
    "optimizer.lr",
    *THINKING_SAMPLING,
    "eval.exclude_from_training",
    "train.replay_routes",
    "data.system_prompt",
)
logger = logging.getLogger(__name__)

type Command = Literal["train", "sft", "dpo", "reward-model", "eval", "chat"]
type Values = dict[str, Any]
"""Config values by their dotted keys."""


def with_defaults(config: Config, command: Command, *, on_gpus: bool | None = None) -> Config:
    """Return `config` with its unset keys chosen for `command`, and log the choices. No weights are read.

    `on_gpus` says whether the run will have GPUs. By default that is whether this process has.
    """
    return _with_values(config, _choose(config, command, on_gpus))


def with_agreed_defaults(config: Config, command: Command) -> Config:
    """Apply `with_defaults` on the ranks of a job. Only each node's first rank reads files. This is collective."""
    return _with_values(config, distributed.from_node_leader(lambda: _choose(config, command, None)))


def with_system_prompts(config: Config, prompts: Mapping[str, str | None]) -> Config:
    """Return `config` with these system prompts, by the name of their data set. `data` itself has the empty name."""
    data = config.data
    mix = {
        name: entry.model_copy(update={"system_prompt": prompts[name]}) if name in prompts else entry
        for name, entry in data.mix.items()
    }
    changes: dict[str, Any] = {"mix": mix} if mix else {}
    if "" in prompts:
        changes["system_prompt"] = prompts[""]
    return config.model_copy(update={"data": data.model_copy(update=changes)})


def _choose(config: Config, command: Command, on_gpus: bool | None) -> Values:
    """Return the values of the unset keys."""
    if on_gpus is None:
        on_gpus = torch.cuda.is_available() and distributed.accelerator() == "cuda"
    # `eval` has no trainer, but must agree with servers that were started for one.
    needs_routes = command == "train" or (command == "eval" and config.rollout.engine == "remote")
    can_replay_routes = needs_routes and _engine_reports_routes(config, on_gpus)
    trains = command not in ("eval", "chat")
    is_resumed = trains and bool(saved_steps(config.output_dir / "checkpoints"))
    earlier = _recorded_config(config) if is_resumed else None
    choices = _Choices(config, model_path=str(config.output_dir) if is_resumed else config.model.path)
    if earlier:
        choices.keep_from(earlier, can_replay_routes=can_replay_routes)

    choices.choose_lora(earlier)
    if choices.is_open("eval.exclude_from_training"):
        choices.values["eval.exclude_from_training"] = True
    if trains:
        choices.choose_learning_rate(METHODS[command])
    if command == "reward-model":
        choices.refuse_model_without_classifier()
    samples = command in ("train", "eval", "chat")
    if samples:
        choices.choose_response_limit()
    if samples and (config.has_held_out or command == "chat"):
        choices.choose_eval_sampling()
        if earlier is None or earlier.eval.samples != config.eval.samples:
            choices.refuse_greedy_samples()
    if can_replay_routes:
        choices.choose_router_replay()
    return choices.values


class _Choices:
    """Collects the values of one config's unset keys. The model's files are read only if a choice depends on them."""

    def __init__(self, config: Config, *, model_path: str) -> None:
        self._config = config
        self._model_path = model_path
        self.values: Values = {}

    def is_open(self, key: str) -> bool:
        """Return whether neither the user nor an earlier choice has set `key`."""
        section, name = key.split(".")
        return key not in self.values and name not in getattr(self._config, section).model_fields_set

    def keep_from(self, earlier: Config, *, can_replay_routes: bool) -> None:
        """Take the values that a resumed run had."""
        config = self._config
        kept = {key: value_of(earlier, key) for key in KEPT_ON_RESUME if self.is_open(key)}
        if not can_replay_routes:
            kept.pop("train.replay_routes", None)
        is_new_evaluation = config.has_held_out and not earlier.has_held_out
        needs_sampling = config.eval.samples > earlier.eval.samples and earlier.eval.temperature == 0
        if is_new_evaluation or needs_sampling:
            kept = {key: value for key, value in kept.items() if key not in THINKING_SAMPLING}
        if config.data.holdout and not earlier.data.holdout:
            kept.pop("eval.exclude_from_training", None)
        said = [f"{key}={value}" for key, value in kept.items() if value != value_of(config, key)]
        if said:
            logger.info("These keys are not set, so they keep the run's values: %s.", ", ".join(said))
        self.values |= kept

        unset = [name for name, entry in config.data.mix.items() if "system_prompt" not in entry.model_fields_set]
        prompts = {name: earlier.data.mix[name].system_prompt for name in unset if name in earlier.data.mix}
        if prompts:
            self.values["data.mix"] = with_system_prompts(config, prompts).data.mix

    def choose_lora(self, earlier: Config | None) -> None:
        """Check `model.lora_targets`, and take the settings of `model.adapter`. `earlier` is a resumed run's config."""
        settings = self._config.model
        if settings.adapter and earlier and earlier.model.adapter:
            # The adapter may be gone by now, and the checkpoint has what it has become.
            unset = [key for key in lora.LORA_KEYS if self.is_open(key) or value_of(self._config, key) is None]
            self.values |= {key: value_of(earlier, key) for key in unset}
        elif settings.adapter or settings.lora_targets:
            with without_weights(self._model_path) as folder:
                table = HFModelConfig.read(folder).table()
            lora.check_targets(settings, table)
            if settings.adapter:
                self.values |= lora.settings_of_adapter(settings, table)

    def choose_learning_rate(self, method: str) -> None:
        has_lora = self._config.model.lora_rank or self._config.model.adapter
        mode = f"{method} with LoRA" if has_lora else method
        self._choose("optimizer.lr", LEARNING_RATES[mode], f"the rate for {mode}")
        if has_lora and self._config.has_critic:
            self._choose("critic.lr", CRITIC_LR_WITH_LORA, "the rate for a critic with LoRA")

    def choose_response_limit(self) -> None:
        """Choose by whether the model thinks, within the positions that the longest prompt leaves."""
        if not self.is_open("rollout.max_new_tokens"):
            return
        model, thinks = self._model
        wanted = NEW_TOKENS_WITH_THINKING if thinks else NEW_TOKENS
        room = model.max_positions - min(self._config.data.max_prompt_tokens, model.max_positions // 2)
        reason = "thinking is on" if thinks else "thinking is off"
        if room < wanted:
            reason += f", and the model has {model.max_positions:,} positions"
        self._choose("rollout.max_new_tokens", min(wanted, room), reason)

    def choose_eval_sampling(self) -> None:
        if not self.is_open("eval.temperature"):
            return
        _, thinks = self._model
        if thinks:
            for key, value in THINKING_SAMPLING.items():
                self._choose(key, value, "Qwen's advice for a model that thinks")
        elif self._config.eval.samples > 1:
            self._choose("eval.temperature", self._config.rollout.temperature, "eval.samples is above 1")

    def refuse_greedy_samples(self) -> None:
        settings = self._config.eval
        if settings.samples > 1 and self.values.get("eval.temperature", settings.temperature) == 0:
            raise UserError(
                f"eval.samples={settings.samples} at eval.temperature=0 would repeat one greedy response. Raise the "
                "temperature or leave it unset, or set eval.samples=1."
            )

    def refuse_model_without_classifier(self) -> None:
        with without_weights(self._model_path) as folder:
            HFModelConfig.read(folder).classifier_class()

    def choose_router_replay(self) -> None:
        if self.is_open("train.replay_routes") and self._model[0].experts:
            self._choose("train.replay_routes", True, "the model has experts, and vLLM reports their routes")

    def _choose(self, key: str, value: float, reason: str) -> None:
        if self.is_open(key):
            self.values[key] = value
            logger.info("%s is not set, so it is %s: %s.", key, str(value).lower(), reason)

    @functools.cached_property
    def _model(self) -> tuple[Architecture, bool]:
        """The model's architecture, and whether it thinks."""
        with without_weights(self._model_path) as folder:
            return HFModelConfig.read(folder).architecture, is_thinking(folder, self._config.data)


def _recorded_config(config: Config) -> Config | None:
    """Return the config.yaml of the run in `output_dir`. If it cannot be read, the resume says so."""
    try:
        return load_config(config.output_dir / "config.yaml")
    except UserError:
        return None


def _engine_reports_routes(config: Config, on_gpus: bool) -> bool:
    rollout = config.rollout
    # Another MoE backend than ours, or another kind of speculative decoding, may not report routes.
    is_customised = not rollout.vllm.keys().isdisjoint(("moe_backend", "speculative_config"))
    return rollout.uses_vllm(on_gpus=on_gpus) and not is_customised


def _with_values(config: Config, values: Values) -> Config:
    config = with_values(config, values)
    if config.algorithm.overlong_buffer > config.rollout.max_new_tokens:
        raise UserError(
            f"algorithm.overlong_buffer exceeds rollout.max_new_tokens ({config.rollout.max_new_tokens}). Lower it."
        )
    return config
