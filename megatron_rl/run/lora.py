"""This module applies `model.adapter` and `model.lora_targets` to a run."""

import logging
from pathlib import Path
from typing import Any

from megatron_rl.chat.template_files import stored_template
from megatron_rl.checkpoint.manifest import STARTING_ADAPTER, Progress
from megatron_rl.checkpoint.starting_adapter import StartingAdapter
from megatron_rl.config import Config, ModelConfig
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.planning.costs import lora_of
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.lora import Lora
from model_bridges.mapping import Rule

LORA_KEYS = ("model.lora_rank", "model.lora_alpha", "model.lora_targets")

logger = logging.getLogger(__name__)


def check_targets(config: ModelConfig, table: list[Rule]) -> None:
    """Refuse a name in `model.lora_targets` that fits no layer in the model's weight table."""
    problem = Lora(1, 1, tuple(config.lora_targets or ())).targets_problem(table)
    if problem:
        raise UserError(f"model.lora_targets: {problem}")


def settings_of_adapter(config: ModelConfig, table: list[Rule]) -> dict[str, Any]:
    """Return the values of `LORA_KEYS` that `model.adapter` has. Refuse any that the config sets otherwise."""
    assert config.adapter is not None
    lora = StartingAdapter(config.adapter, table).lora
    targets = list(lora.targets) if lora.targets else None
    conflicts = []
    if "lora_rank" in config.model_fields_set and config.lora_rank != lora.rank:
        conflicts.append(f"model.lora_rank={lora.rank}")
    if config.lora_alpha not in (None, lora.alpha):
        conflicts.append(f"model.lora_alpha={lora.alpha}")
    if config.lora_targets:
        named = Lora(lora.rank, lora.alpha, tuple(config.lora_targets))
        if list(named.table(table)) != list(lora.table(table)):
            conflicts.append(f"model.lora_targets={targets or 'null'}")
    if conflicts:
        raise UserError(
            f"model.adapter has {' and '.join(conflicts)}, and the config sets something else. Leave those keys out."
        )
    modules = "every linear layer" if targets is None else f"{', '.join(targets):.200}"
    logger.info("model.adapter has rank %d and alpha %g, on %s.", lora.rank, lora.alpha, modules)
    return dict(zip(LORA_KEYS, (lora.rank, lora.alpha, config.lora_targets or targets), strict=True))


def adapter_for_run(config: Config, base: HFCheckpoint, resumed: Progress | None) -> StartingAdapter | None:
    """Open `model.adapter`, if the run needs it. `resumed` is the progress of the checkpoint that it resumes.

    A resumed run has its adapter in its checkpoint. It needs the one that it began with only as the KL reference.
    """
    name = config.model.adapter
    if resumed is None:
        return open_adapter(config, base) if name else None

    began_with = resumed.fingerprints.get(STARTING_ADAPTER)
    is_reference = TrainerSettings.of(config).starts_as_reference
    if not is_reference and name in (None, resumed.adapter_path):
        return None
    adapter = open_adapter(config, base) if name else None
    if began_with != (adapter.fingerprint() if adapter else None):
        origin = f"the adapter that was then in {resumed.adapter_path}" if began_with else "no adapter"
        raise UserError(
            f"{config.output_dir} holds a run that began with {origin}, and model.adapter is now another: {name}. To "
            "resume the run, name what it began with. To train this adapter, name another output_dir."
        )
    return adapter


def open_adapter(config: Config, base: HFCheckpoint) -> StartingAdapter:
    """Open `model.adapter`, and check that it belongs to `base` and to the config's chat template."""
    assert config.model.adapter is not None
    adapter = StartingAdapter(config.model.adapter, base.table)
    adapter.check_base(base, config.model.path)
    expected = lora_of(config.model)
    if expected is None or list(expected.table(base.table)) != list(adapter.lora.table(base.table)):
        raise UserError(f"model.adapter has another rank or other modules than this run: {adapter.lora}.")

    template = stored_template(adapter.assets)
    if config.data.chat_template is None and template not in (None, stored_template(base.folder)):
        raise UserError(
            "model.adapter was saved with another chat template than that of model.path. Name the one to use in "
            f"data.chat_template. The adapter's is in {adapter.assets}."
        )
    return adapter


def adapter_to_sample_with(config: Config, base: HFCheckpoint) -> StartingAdapter | None:
    """Open `model.adapter`, if it is set, for a command that merges it into `base` and trains nothing."""
    if config.model.adapter is None:
        return None
    path = Path(config.model.path).expanduser().resolve()
    run = config.output_dir.resolve()
    is_export = path.parent == run and path.name.partition("_")[0] == "hf"
    if is_export or path == run or path.is_relative_to(run / "checkpoints"):
        raise UserError(
            f"model.path, {config.model.path}, comes from this run, so it already has model.adapter in it. Set "
            "model.adapter=null."
        )
    return open_adapter(config, base)
