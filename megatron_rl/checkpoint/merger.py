"""This module exports a checkpoint of any layout as a Hugging Face folder like the one that it came from."""

import logging
from pathlib import Path

from megatron_rl.checkpoint.adapters import write_peft
from megatron_rl.checkpoint.folders import building, require_unused
from megatron_rl.checkpoint.reader import Checkpoint, find_checkpoint
from megatron_rl.utils.progress import phase
from model_bridges.errors import UserError
from model_bridges.hf.tensor_files import write_safetensors
from model_bridges.runtime import distributed

logger = logging.getLogger(__name__)


def export(checkpoint: Checkpoint, folder: Path, adapter: bool = False) -> None:
    """Write the model, or only its LoRA adapter, to `folder`. The ranks divide its files among them."""
    lora = checkpoint.manifest.lora
    if adapter and lora is None:
        raise UserError(f"{checkpoint.folder} was not trained with LoRA, so it has no adapter. Leave out --adapter.")
    if adapter and checkpoint.manifest.has_encoder("weights"):
        raise UserError(
            f"{checkpoint.folder} has a trained vision encoder, which no adapter holds. Leave out --adapter."
        )
    if adapter and checkpoint.manifest.has_trained_mtp:
        logger.warning("No adapter holds the trained MTP layer. To have it, export without --adapter.")
    with phase("Exporting the model"), building(folder) as partial:
        if not adapter:
            model = checkpoint.merged_model()
            if distributed.rank() == 0:
                model.copy_assets(partial)
            write_safetensors(partial, model.stored.specs, model.stored.read, distributed.rank(), distributed.size())
        elif distributed.rank() == 0 and lora:
            write_peft(partial, checkpoint.model(), lora, checkpoint.read, checkpoint.progress.model_path)


def export_command(path: Path, folder: Path, adapter: bool = False) -> None:
    if (found := find_checkpoint(path)) is None:
        raise UserError(f"{path} is not a checkpoint. Name a folder such as runs/gsm8k/checkpoints/step_100.")
    require_unused(folder)
    if distributed.size() > 1:
        distributed.join()
    export(Checkpoint(found), folder, adapter)
