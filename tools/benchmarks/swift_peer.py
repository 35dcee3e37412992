"""The `--swift` peer: ms-swift's GRPO with colocated vLLM, at the settings of its Qwen3.5-2B example.

The example's KL loss and DeepSpeed are left out: our side has no KL loss, and there is one GPU.
"""

import json
import os
import random
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers
from benchmarks.workload import GIB, Figures, Setting, WaitForGpu, medians, peak_gib
from model_bridges.runtime import distributed

TEMPLATE_TOKENS = 7
"""The number of tokens that ms-swift's chat template puts around a prompt, with the tokenizer here."""
MICRO_BATCH = 4


def steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time whole GRPO steps of ms-swift."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29517")
    import swift
    from swift.callbacks import TrainerCallback, callbacks_map
    from swift.rewards import ORM, orms

    workload = setting.workload
    folder = setting.folder / "swift"
    measured: list[Figures] = []
    peers.write_whole_model(setting, folder)
    _write_prompts(setting, folder / "rows.jsonl")

    class Coin(ORM):
        """A random reward."""

        def __call__(self, completions: list[str], **_: Any) -> list[float]:
            return [random.random() for _ in completions]

    class Clock(TrainerCallback):
        """Adds an entry to `measured` for each step. Its seconds are the end time minus the start time."""

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if len(measured) == 1:  # The first step compiles, and does not count.
                wait_for_gpu()
            measured.append({"seconds": -time.perf_counter(), "tokens": 0})

        def on_step_end(self, *_: Any, **__: Any) -> None:
            distributed.synchronize()
            measured[-1]["seconds"] += time.perf_counter()

    orms["coin"] = Coin
    callbacks_map["clock"] = Clock
    _fix_lengths(setting, measured)
    on_gpu = torch.cuda.is_available()
    # Told its cache's size, vLLM does not measure the free memory, which our side changes as it starts.
    engine_options = {"language_model_only": True, "kv_cache_memory_bytes": 16 * GIB if on_gpu else GIB} | setting.vllm
    enforce_eager = engine_options.pop("enforce_eager", False)
    arguments = swift.RLHFArguments(
        rlhf_type="grpo",
        model=str(folder),
        model_type="qwen3_5",
        template="qwen3_5",
        enable_thinking=False,
        dataset=[str(folder / "rows.jsonl")],
        reward_funcs=["coin"],
        callbacks=["clock"],
        tuner_type="full",
        torch_dtype="bfloat16",
        use_vllm=True,
        vllm_mode="colocate",
        vllm_gpu_memory_utilization=0.4,
        vllm_max_model_len=workload.prompt_tokens + workload.new_tokens + 2 * TEMPLATE_TOKENS,
        vllm_enforce_eager=enforce_eager,
        vllm_engine_kwargs=engine_options,
        sleep_level=1 if on_gpu else 0,
        num_generations=workload.group,
        max_completion_length=workload.new_tokens,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=workload.prompts * workload.group // MICRO_BATCH,
        temperature=1.0,
        beta=0.0,
        max_steps=setting.repeats + 1,
        output_dir=str(folder / "run"),
        save_strategy="no",
        report_to=["none"],
        check_model=False,
        use_cpu=not on_gpu,
    )
    swift.rlhf_main(arguments)
    return medians(measured) | {"peak_gib": peak_gib()}


def _fix_lengths(setting: Setting, measured: list[Figures]) -> None:
    """Make each response as long as the workload says, and count its tokens in the last entry of `measured`.

    ms-swift has one limit for all responses, and no option to sample past an end token.
    """
    from swift.infer_engine import VllmEngine

    lengths = setting.workload.lengths()
    original = VllmEngine._add_request

    def add_request(engine: Any, inputs: dict[str, Any], sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
        sampling_params.max_tokens = next(lengths)
        sampling_params.ignore_eos = True
        sampling_params.stop = []
        sampling_params.stop_token_ids = []
        measured[-1]["tokens"] += len(inputs["input_ids"]) + sampling_params.max_tokens
        return original(engine, inputs, sampling_params, *args, **kwargs)

    VllmEngine._add_request = add_request


def _write_prompts(setting: Setting, path: Path) -> None:
    """Write the workload's prompts as chat messages, shortened by what the template adds."""
    lines = []
    for ids in setting.workload.prompt_ids(steps=setting.repeats + 1):
        if len(ids) > TEMPLATE_TOKENS:
            ids = ids[TEMPLATE_TOKENS:]
        message = {"role": "user", "content": " ".join(map(str, ids))}
        lines.append(json.dumps({"messages": [message]}) + "\n")
    path.write_text("".join(lines))
