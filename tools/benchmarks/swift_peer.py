"""ms-swift's GRPO with colocated vLLM, at the settings of its Qwen3.5-2B example, on the row's work.

The example's KL loss and DeepSpeed are left out: our side has no KL loss, and there is one GPU.
"""

import json
import os
import random
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks import peers
from benchmarks.workload import GIB, Figures, Setting, Turn, medians, peak_gib
from model_bridges.runtime import distributed

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<|video_pad|>", "<|image_pad|>"]
TEMPLATE_TOKENS = 7
"""What its chat template puts around a prompt, in this tokenizer."""


def steps(setting: Setting, turn: Turn) -> Figures:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29517")
    import swift
    from swift.callbacks import TrainerCallback, callbacks_map
    from swift.rewards import ORM, orms

    workload, measured, folder = setting.workload, list[Figures](), setting.folder / "swift"
    _write_model(setting, folder)
    prompts = (" ".join(map(str, ids[TEMPLATE_TOKENS:] or ids)) for ids in workload.prompt_ids(setting.repeats + 1))
    rows = (json.dumps({"messages": [{"role": "user", "content": prompt}]}) + "\n" for prompt in prompts)
    (folder / "rows.jsonl").write_text("".join(rows))

    class Coin(ORM):
        def __call__(self, completions: list[str], **_: Any) -> list[float]:
            return [random.random() for _ in completions]

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if len(measured) == 1:  # The first step compiles, and does not count.
                turn()
            measured.append({"seconds": -time.perf_counter(), "tokens": 0})

        def on_step_end(self, *_: Any, **__: Any) -> None:
            distributed.synchronize()
            measured[-1]["seconds"] += time.perf_counter()

    orms["coin"], callbacks_map["clock"] = Coin, Clock
    _fix_lengths(setting, measured)
    on_gpu, batch = torch.cuda.is_available(), 4
    # Told its cache's size, vLLM does not measure the free memory, which our side changes as it starts.
    engine = {"language_model_only": True, "kv_cache_memory_bytes": 16 * GIB if on_gpu else GIB} | setting.vllm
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
        vllm_enforce_eager=engine.pop("enforce_eager", False),
        vllm_engine_kwargs=engine,
        sleep_level=int(on_gpu),
        num_generations=workload.group,
        max_completion_length=workload.new_tokens,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=workload.prompts * workload.group // batch,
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
    """It has one limit for all responses, and no way to go on past an end token."""
    from swift.infer_engine import VllmEngine

    lengths, add = setting.workload.lengths(), VllmEngine._add_request

    def add_request(engine: Any, inputs: dict[str, Any], asked: Any, *others: Any, **options: Any) -> Any:
        asked.max_tokens, asked.ignore_eos, asked.stop, asked.stop_token_ids = next(lengths), True, [], []
        measured[-1]["tokens"] += len(inputs["input_ids"]) + asked.max_tokens
        return add(engine, inputs, asked, *others, **options)

    VllmEngine._add_request = add_request


def _write_model(setting: Setting, folder: Path) -> None:
    """It loads a whole checkpoint, with a processor and Qwen's special tokens."""
    model = peers.random_model(setting)
    model.save_pretrained(folder)
    words = [*map(str, range(model.config.text_config.vocab_size - len(SPECIAL))), *SPECIAL]
    backend = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", extra_special_tokens=SPECIAL
    )
    images, videos = transformers.Qwen2VLImageProcessor(patch_size=16), transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(folder)
