"""Export a checkpoint of any layout as a Hugging Face folder, with the same files as the model that it came from."""

import logging
from pathlib import Path

from megatron_rl.checkpoint import adapters, card
from megatron_rl.checkpoint.folders import building, require_unused
from megatron_rl.checkpoint.reader import Checkpoint, find_checkpoint
from megatron_rl.utils.progress import phase
from model_bridges.errors import UserError
from model_bridges.hf import hub
from model_bridges.hf.checkpoint import ADAPTER_CONFIG, HFCheckpoint
from model_bridges.hf.hub import is_hub_id
from model_bridges.hf.tensor_files import SafetensorsFolder, write_safetensors
from model_bridges.runtime import distributed

_BASE_MODEL_FOLDER = "base_model"
"""Where an adapter's export holds its base model, if transformers could not load that from anywhere else."""

logger = logging.getLogger(__name__)


def export(checkpoint: Checkpoint, folder: Path, *, adapter: bool = False, keep_earlier_as: str | None = None) -> None:
    """Write the model to `folder`, or with `adapter` only its LoRA adapter. This is collective.

    The ranks divide the model's files among them. `keep_earlier_as` is the new name for what is in `folder` now.
    """
    if adapter:
        _check_has_adapter(checkpoint)
    with phase("Exporting the model"), building(folder, keep_earlier_as=keep_earlier_as) as partial:
        if not adapter:
            _write_model(checkpoint, partial)
        elif distributed.rank() == 0:
            _write_adapter(checkpoint, partial, final_folder=folder.resolve())
    if adapter:
        code = adapters.loading_code(checkpoint.model(), str(folder.resolve()))
        logger.info("This loads the adapter:\n%s", code)


def export_command(path: Path, folder: Path, adapter: bool = False) -> None:
    """Run the `export` command. `path` is a checkpoint, or a run's folder for its newest checkpoint.

    Under torchrun this is collective.
    """
    checkpoint_folder = find_checkpoint(path)
    if checkpoint_folder is None:
        raise UserError(f"{path} is not a checkpoint. Name a folder such as runs/gsm8k/checkpoints/step_100.")
    require_unused(folder)
    if distributed.size() > 1:
        distributed.join()
    checkpoint = Checkpoint(checkpoint_folder)
    if checkpoint.progress.training is None:
        run_folder = checkpoint_folder.absolute().parent.parent
        checkpoint.progress.training = card.training_in_run_folder(run_folder)
    export(checkpoint, folder, adapter=adapter)


def _check_has_adapter(checkpoint: Checkpoint) -> None:
    """Raise a `UserError` unless a LoRA adapter can reproduce the checkpoint's policy."""
    if checkpoint.manifest.lora is None:
        raise UserError(f"{checkpoint.folder} was not trained with LoRA, so it has no adapter. Leave out --adapter.")
    if checkpoint.has_trained_encoder():
        raise UserError(
            f"{checkpoint.folder} has a trained vision encoder, which no adapter holds. Leave out --adapter."
        )
    if checkpoint.is_classifier():
        raise UserError(f"{checkpoint.folder} is a reward model, whose head no adapter holds. Leave out --adapter.")
    for head in checkpoint.manifest.trained_heads:
        logger.warning("No adapter holds the trained %s head. To have it, export without --adapter.", head.upper())


def _write_model(checkpoint: Checkpoint, folder: Path) -> None:
    """Write this rank's share of the weight files. Rank 0 also writes the config, the tokenizer and the card."""
    model = checkpoint.merged_model()
    write_safetensors(folder, model.stored.specs, model.stored.read, distributed.rank(), distributed.size())
    if distributed.rank() == 0:
        model.copy_assets(folder)
        card.write_card(folder, checkpoint.manifest, source=model.folder)


def _write_adapter(checkpoint: Checkpoint, folder: Path, *, final_folder: Path) -> None:
    """Write the adapter with the tokenizer, and with its base model if transformers cannot load that otherwise.

    `folder` is temporary, and will be renamed to `final_folder`.
    """
    base = checkpoint.model()
    lora = checkpoint.manifest.lora
    assert lora is not None
    base_name = _loadable_name(checkpoint.progress.model_path, base)
    if base_name is None:
        _write_base_model(base, folder / _BASE_MODEL_FOLDER)
        base_name = str(final_folder / _BASE_MODEL_FOLDER)
        logger.info(
            "transformers cannot open the run's starting model as %s with the same weights, so it is written to %s. "
            "If you move that, change base_model_name_or_path in %s.",
            checkpoint.progress.model_path,
            base_name,
            ADAPTER_CONFIG,
        )
    base.copy_assets(folder)
    # With a model's config in it, transformers would take the folder for a whole model.
    (folder / "config.json").unlink()
    adapters.write_peft(folder, base, lora, checkpoint.read, base_name=base_name)
    loading_code = adapters.loading_code(base, final_folder.name)
    card.write_card(folder, checkpoint.manifest, source=base.folder, adapter_code=loading_code)


def _write_base_model(base: HFCheckpoint, folder: Path) -> None:
    base.write(folder)
    (folder / card.NAME).unlink(missing_ok=True)


def _loadable_name(model_path: str, base: HFCheckpoint) -> str | None:
    """Return a name under which transformers finds `base` from any working directory, if `model_path` gives one."""
    is_on_hub = is_hub_id(model_path)
    folder = hub.cached_folder(model_path) if is_on_hub else Path(model_path).expanduser().absolute()
    if folder is None or (folder / ADAPTER_CONFIG).exists():
        return None
    try:
        candidate = HFCheckpoint(folder, SafetensorsFolder(folder))
    except UserError:
        return None
    # transformers would run an FP8 model in FP8, whereas the adapter was trained on its dequantized weights.
    if candidate.is_dequantized or candidate.fingerprint() != base.fingerprint():
        return None
    if is_on_hub:
        return model_path
    # A run's export is replaced by a later one when that run is continued.
    is_in_run_folder = (folder.parent / "checkpoints" / "exported_step").exists()
    if is_in_run_folder and folder.name in ("hf", "hf_best"):
        return None
    return str(folder)
