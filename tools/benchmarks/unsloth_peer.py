"""The `--unsloth` peer: GRPO with LoRA through Unsloth's public API, at the settings of its Qwen3.5-4B GRPO notebook.

As in the notebook, transformers samples and not vLLM, and a micro-batch is one group. The notebook's GSPO is left out,
since our side has none.
"""

import os
import random
import sys
from typing import Any

import torch
import yaml

from benchmarks.workload import Figures, Setting, WaitForGpu, medians, peak_gib


def steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time whole GRPO steps of Unsloth. `peer_overrides` are arguments of TRL's `GRPOConfig`."""
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", HF_HUB_OFFLINE="1")
    # Unsloth writes the code that it generates into the working directory.
    os.chdir(setting.folder)
    # The notebook has no vLLM, and ours needs a newer transformers than Unsloth allows.
    sys.modules["vllm"] = None  # type: ignore[assignment]
    # Unsloth must be imported before the libraries that it changes.
    import unsloth

    # isort: split
    import datasets
    import trl

    from benchmarks import peers
    from model_bridges.kernels import patches

    # This only shortens the first step, in which Triton tries each kernel's settings.
    patches.tune_in_parallel()
    workload = setting.workload
    model, processor = unsloth.FastVisionModel.from_pretrained(
        str(setting.folder / "whole"),
        max_seq_length=workload.prompt_tokens + workload.new_tokens,
        load_in_4bit=False,
        fast_inference=False,
    )
    model = unsloth.FastVisionModel.get_peft_model(
        model,
        r=workload.lora_rank,
        lora_alpha=workload.lora_rank,
        finetune_vision_layers=False,
        use_gradient_checkpointing="unsloth",
    )
    measured: list[Figures] = []

    def coin(completion_ids: list[list[int]], **_: Any) -> list[float]:
        """Return random rewards, and count the step's tokens."""
        measured[-1]["tokens"] = sum(workload.prompt_tokens + len(ids) for ids in completion_ids)
        return [random.random() for _ in completion_ids]

    arguments = peers.trainer_arguments(setting) | {
        "num_generations": workload.group,
        "max_completion_length": workload.new_tokens,
        "generation_kwargs": {"min_new_tokens": workload.new_tokens},
        "per_device_train_batch_size": workload.batch,
        "gradient_accumulation_steps": workload.prompts * workload.group // workload.batch,
        "learning_rate": 5e-6,
        "optim": "adamw_8bit" if torch.cuda.is_available() else "adamw_torch",
        "loss_type": "dr_grpo",
        "beta": 0.0,
    }
    for override in setting.peer_overrides:
        key, _, value = override.partition("=")
        arguments[key] = yaml.safe_load(value)
    prompts = workload.prompt_texts(setting.repeats + 1)
    trainer = trl.GRPOTrainer(
        model=model,
        reward_funcs=[coin],
        args=trl.GRPOConfig(**arguments),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=processor,
        # The first step compiles, which takes long, so it runs while the other side starts.
        callbacks=[peers.Clock(measured, before_second_step=wait_for_gpu)],
    )
    trainer.train()
    return medians(measured) | {"peak_gib": peak_gib()}
