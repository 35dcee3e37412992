"""The benchmark's rows: the work of each, and the sides that are measured on it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from benchmarks.drafts import draft_overrides
from benchmarks.workload import Workload


class Side(NamedTuple):
    """One party to a row, such as megatron-rl, a peer, or a variant of our settings."""

    function: str
    """The function that measures it, as `module:name` within `benchmarks`."""
    overrides: Sequence[str] = ()
    """Config overrides. Those of the command line win over them."""
    peer: str = ""
    """For a peer, its key in `results.PEERS`."""


class Row(NamedTuple):
    """One benchmark."""

    kind: Literal["passes", "update", "steps", "decode", "dpo", "generate", "fit", "start", "kernel"]
    workload: Workload
    sides: Mapping[str, Side]
    """By name, in the order in which they are timed. megatron-rl is `ours`, and the default peer is `peers`."""

    @property
    def opens_run(self) -> bool:
        """Return whether the row runs a whole command, which needs a tokenizer."""
        return self.reads_weights or self.kind in ("steps", "fit")

    @property
    def reads_weights(self) -> bool:
        """Return whether the row reads the model's weights from files. The other rows draw them."""
        return self.kind in ("dpo", "generate", "start")


def _passes(size: str, *, sequences: int, tokens: int, batch: int) -> Row:
    """Return a row that times forward and backward passes, with `batch` sequences in a micro-batch."""
    workload = Workload(size, prompts=sequences, group=1, prompt_tokens=1, new_tokens=tokens - 1, batch=batch)
    peer = Side("peers:forward_backward", peer="transformers")
    return Row("passes", workload, {"ours": Side("our_updates:forward_backward"), "peers": peer})


def _update(function: str, workload: Workload) -> Row:
    """Return a row that times the trainer alone, with this function of `our_updates`."""
    return Row("update", workload, {"ours": Side(f"our_updates:{function}")})


def _steps(workload: Workload) -> Row:
    """Return a row that times whole RL steps, ours and TRL's."""
    return Row("steps", workload, {"ours": Side("our_steps:steps"), "peers": Side("peers:steps", peer="TRL")})


def _decode(size: str, *, prompt_tokens: int, batches: tuple[int, ...], variants: Mapping[str, list[str]]) -> Row:
    """Return a row that times decode steps. `variants` has the config overrides of each side."""
    workload = Workload(size, prompts=1, group=1, prompt_tokens=prompt_tokens, new_tokens=512, batches=batches)
    return Row("decode", workload, {name: Side("decoding:decode", overrides) for name, overrides in variants.items()})


def _generate(workload: Workload) -> Row:
    """Return a row that compares `generate` with the sampling of a training run."""
    # The training run goes first, so that its memory is free again when ours is read.
    return Row("generate", workload, {"training": Side("generating:training"), "ours": Side("generating:generate")})


def _fit(size: str, recipe: str, *, card_gib: int, prompts: int, new_tokens: int) -> Row:
    """Return a row that runs a recipe on a card of its size. `prompts` and `new_tokens` are the recipe's."""
    workload = Workload(
        size,
        prompts=prompts,
        group=8,
        prompt_tokens=512,
        new_tokens=new_tokens,
        median_tokens=new_tokens // 32,
        recipe=recipe,
        card_gib=card_gib,
    )
    return Row("fit", workload, {"ours": Side("small_card:recipe_steps")})


ROWS = {
    "pass-2b": _passes("2B", sequences=8, tokens=4096, batch=2),
    "pass-9b": _passes("9B", sequences=4, tokens=4096, batch=1),
    "pass-moe": _passes("35B-A3B, four layers", sequences=8, tokens=4096, batch=2),
    "pass-long": _passes("4B", sequences=1, tokens=24576, batch=1),
    "sample-131k": _update("planned_update", Workload("4B", prompts=1, group=1, prompt_tokens=1, new_tokens=131071)),
    "update-2b": _update("recipe_update", Workload("2B", prompts=8, group=8, prompt_tokens=100, new_tokens=1024)),
    "offload-4b": _update("offloaded_update", Workload("4B", prompts=1, group=2, prompt_tokens=8192, new_tokens=16384)),
    "tenfold": _update("tenfold", Workload("2B", prompts=6, group=8, prompt_tokens=256, new_tokens=512)),
    "image": _update(
        "shared_image", Workload("2B", prompts=16, group=8, prompt_tokens=1056, new_tokens=128, image_side=32)
    ),
    "step": _steps(Workload("2B", prompts=32, group=8, prompt_tokens=256, new_tokens=512, batch=16)),
    "long-prompt": _steps(Workload("2B", prompts=8, group=8, prompt_tokens=4096, new_tokens=512, batch=4)),
    "long-tail": _steps(
        Workload("2B", prompts=32, group=8, prompt_tokens=256, new_tokens=2048, median_tokens=256, batch=4)
    ),
    "reasoning": _steps(
        Workload("4B", prompts=16, group=8, prompt_tokens=100, new_tokens=16384, median_tokens=3000, batch=1)
    ),
    "lora-4b": _steps(Workload("4B", prompts=8, group=8, prompt_tokens=256, new_tokens=512, lora_rank=16)),
    "lora-9b": Row(
        "steps",
        Workload("9B", prompts=8, group=8, prompt_tokens=256, new_tokens=512),
        {"ours": Side("our_steps:lora_steps")},
    ),
    "ahead": Row(
        "steps",
        Workload("2B", prompts=32, group=8, prompt_tokens=256, new_tokens=2048, median_tokens=256),
        {"ours": Side("our_steps:steps", ["rollout.max_staleness=2"])},
    ),
    "masks": Row(
        "steps",
        Workload("HuggingFaceTB/SmolLM2-360M-Instruct", prompts=32, group=8, prompt_tokens=256, new_tokens=512),
        {
            "ours": Side("our_steps:steps", ["rollout.top_p=0.95"]),
            "no masks": Side("our_steps:steps", ["rollout.top_p=0.95", "rollout.sampling_mask=false"]),
            "no top-p": Side("our_steps:steps"),
        },
    ),
    "decode-2b": _decode(
        "2B",
        prompt_tokens=256,
        batches=(1, 8, 64, 256),
        variants={"ours": [], "float16 state": ["rollout.state_dtype=float16"]},
    ),
    "draft-4b": _decode(
        "4B",
        prompt_tokens=1024,
        batches=(2, 24, 55, 120),
        variants={"ours": draft_overrides(3), "rejected": draft_overrides(1), "plain": []},
    ),
    "draft-9b": _decode(
        "9B",
        prompt_tokens=256,
        batches=(1, 8, 32),
        variants={"ours": [*draft_overrides(3), "rollout.adaptive_drafts=false"], "plain": []},
    ),
    "fp8-9b": _decode(
        "9B", prompt_tokens=256, batches=(1, 8, 32), variants={"ours": ["rollout.quantization=fp8"], "plain": []}
    ),
    "dpo": Row(
        "dpo",
        Workload("2B", prompts=16, group=2, prompt_tokens=4096, new_tokens=256, batch=2),
        {"ours": Side("preferences:our_steps"), "peers": Side("preferences:trl_steps", peer="TRL")},
    ),
    "generate": _generate(Workload("2B", prompts=250, group=2, prompt_tokens=32, new_tokens=32, rows=100_000)),
    "generate-step": _generate(Workload("2B", prompts=32, group=8, prompt_tokens=256, new_tokens=512, rows=320)),
    "fit-4b-lora": _fit("4B", "one_gpu_4b_lora.yaml", card_gib=24, prompts=4, new_tokens=16384),
    "fit-9b-lora": _fit("9B", "one_gpu_9b_lora.yaml", card_gib=24, prompts=4, new_tokens=4096),
    "fit-4b": _fit("4B", "one_gpu_4b.yaml", card_gib=79, prompts=32, new_tokens=16384),
    "fit-27b-lora": _fit("27B", "one_gpu_27b_lora.yaml", card_gib=79, prompts=4, new_tokens=16384),
    "fit-35b-lora": _fit("35B-A3B", "one_gpu_35b_a3b_lora.yaml", card_gib=139, prompts=8, new_tokens=8192),
    "start": Row(
        "start",
        Workload("2B", prompts=8, group=8, prompt_tokens=100, new_tokens=8192),
        {"ours": Side("starting:first_token")},
    ),
    "checkpoint": Row(
        "update",
        Workload("2B", prompts=1, group=1, prompt_tokens=1, new_tokens=1),
        {"ours": Side("checkpoints:save_resume_export")},
    ),
    "convolution": Row(
        "kernel",
        Workload("2B", prompts=2, group=1, prompt_tokens=1, new_tokens=4095),
        {"ours": Side("convolution:convolutions")},
    ),
    "attention": Row(
        "kernel",
        Workload("4B", prompts=1, group=1, prompt_tokens=1, new_tokens=24575),
        {"ours": Side("attention:attentions")},
    ),
}


def shrink(workload: Workload) -> Workload:
    """Return a workload of the same kind that is small enough for a CPU."""
    workload = dataclasses.replace(
        workload,
        size="tiny MoE" if workload.size == "35B-A3B" else "tiny",
        prompts=2,
        prompt_tokens=math.ceil(workload.prompt_tokens / 128),
        new_tokens=max(2, math.ceil(workload.new_tokens / 128)),
        median_tokens=workload.median_tokens and math.ceil(workload.median_tokens / 128),
        image_side=workload.image_side // 16,
        rows=min(workload.rows, 20),
    )
    if workload.batches:
        return dataclasses.replace(workload, new_tokens=32, batches=(1, 2))
    return workload
