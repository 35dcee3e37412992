"""Both sides of the `dpo` row: a step of our `dpo` command, and one of TRL's DPOTrainer, on the same pairs."""

import asyncio
import itertools
import json
import time

import numpy as np

from benchmarks import configs
from benchmarks.workload import Figures, Setting, WaitForGpu, medians, peak_gib
from megatron_rl.chat.tokenizer import load_tokenizer
from model_bridges.runtime import distributed


def our_steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time our steps, each from reading its pairs to the optimizer's update."""
    # `asyncio.run` would close the run, which then saves a checkpoint.
    return asyncio.new_event_loop().run_until_complete(_our_steps(setting, wait_for_gpu))


async def _our_steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    # These load Megatron, which the peer's process has no use for.
    from benchmarks.our_steps import last_metrics
    from benchmarks.runs import open_unsaved_run
    from megatron_rl.loops import supervised
    from megatron_rl.loops.objectives import make_objective
    from megatron_rl.run.command_configs import for_command

    data = setting.folder / "pairs.jsonl"
    data.write_text("".join(json.dumps(pair) + "\n" for pair in _pairs(setting)))
    overrides = [
        f"data.train={data}",
        f"preference.batch_size={setting.workload.prompts}",
        configs.with_template(setting),
    ]
    # A run saves its last step, so that must not be among the timed ones.
    overrides.append(f"train.steps={setting.repeats + 2}")
    distributed.join()
    config = for_command(configs.make_config(setting, *overrides), "dpo")
    objective = make_objective(config, "dpo")
    run = await open_unsaved_run(config, lambda context: supervised.Conversations(context, objective), command="dpo")
    wait_for_gpu()
    measured = []
    for _ in itertools.islice(run.remaining_steps(), setting.repeats + 1):
        start = time.perf_counter()
        await supervised.take_step(run, objective)
        distributed.synchronize()
        seconds = time.perf_counter() - start
        measured.append({"seconds": seconds} | last_metrics(run, "tokens", "tokens_computed", "mfu"))
    return medians(measured) | {"peak_gib": peak_gib()}


def trl_steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time TRL's steps. Like ours, each has the reference model's forward pass, and no recomputation."""
    import datasets
    import trl

    from benchmarks import peers

    workload = setting.workload
    pairs_per_batch = max(1, workload.batch // 2)
    measured: list[Figures] = []
    arguments = trl.DPOConfig(
        **peers.trainer_arguments(setting),
        per_device_train_batch_size=pairs_per_batch,
        gradient_accumulation_steps=workload.prompts // pairs_per_batch,
        max_length=None,
        gradient_checkpointing=False,
    )
    trainer = trl.DPOTrainer(
        peers.random_model(setting),
        ref_model=peers.random_model(setting).eval(),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(_pairs(setting)),
        processing_class=load_tokenizer(setting.folder),
        callbacks=[peers.Clock(measured)],
    )
    # A first pass would compete with our side for memory, so the kernels compile in the untimed step.
    wait_for_gpu()
    trainer.train()
    tokens = trainer.state.log_history[-1]["num_tokens"] / len(measured)
    return medians(measured) | {"tokens": int(tokens), "peak_gib": peak_gib()}


def _pairs(setting: Setting) -> list[dict[str, str]]:
    """Return the pairs of all steps. With its end token, a reply has the workload's `new_tokens`."""
    workload = setting.workload
    generator = np.random.default_rng(1)

    def reply() -> str:
        ids = generator.integers(low=10, high=900, size=workload.new_tokens - 1)
        return "".join(f" {token}" for token in ids) + " "

    prompts = workload.prompt_texts(setting.repeats + 1)
    return [{"prompt": prompt, "chosen": reply(), "rejected": reply()} for prompt in prompts]
