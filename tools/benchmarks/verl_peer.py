"""The `--verl` peer: verl's GRPO with FSDP2 and colocated vLLM. `verl_job` has its settings."""

import itertools
import json

from benchmarks import verl_job
from benchmarks.verl_job import MODEL, ROLLOUT
from benchmarks.workload import Figures, Setting, WaitForGpu, Workload, medians

METRICS = {
    "seconds": "timing_s/step",
    "time_rollout": "timing_s/gen",
    "time_old_logprobs": "timing_s/old_log_prob",
    "time_train": "timing_s/update_actor",
    "time_sync": "timing_s/update_weights",
    "tokens": "perf/total_num_tokens",
    "peak_gib": "actor/perf/max_memory_allocated_gb",
}
"""verl's name for each figure."""


def step_lengths(workload: Workload) -> list[int]:
    """Return the lengths of a step's responses. If they are all the same, the first loses one token.

    verl fails on Qwen3.5 when all sequences of a step have one length. It then takes the wrong dimension of the M-RoPE
    positions as the ragged one (verl's issue 7899).
    """
    lengths = list(itertools.islice(workload.lengths(), workload.prompts * workload.group))
    if len(set(lengths)) == 1:
        lengths[0] -= 1
    return lengths


def steps(setting: Setting, wait_for_gpu: WaitForGpu) -> Figures:
    """Time whole GRPO steps of verl, by its own clock."""
    assert setting.environment
    workload = setting.workload
    folder = setting.folder / "verl"
    folder.mkdir()
    lengths = itertools.cycle(step_lengths(workload))
    rows = []
    for prompt in workload.prompt_texts(setting.repeats + 1):
        group_lengths = list(itertools.islice(lengths, workload.group))
        rows.append(verl_job.make_row([{"role": "user", "content": prompt}], lengths=group_lengths))
    agent_loops = folder / "agent_loops.yaml"
    agent_loops.write_text(json.dumps([{"name": "fixed", "_target_": "benchmarks.verl_plugin.FixedLengths"}]))

    settings = verl_job.batch_settings(
        prompts=workload.prompts,
        group=workload.group,
        prompt_tokens=workload.prompt_tokens,
        new_tokens=workload.new_tokens,
        batch=workload.batch,
    )
    settings |= {
        f"{MODEL}.path": str(setting.folder / "whole"),
        f"{ROLLOUT}.ignore_eos": True,
        f"{ROLLOUT}.agent.agent_loop_config_path": str(agent_loops),
        f"{ROLLOUT}.agent.default_agent_loop": "fixed",
        "reward.custom_reward_function.name": "coin",
    }
    engine_options = {"language_model_only": True} | setting.vllm
    settings |= {f"+{ROLLOUT}.engine_kwargs.vllm.{name}": value for name, value in engine_options.items()}

    # verl cannot be paused once it has started, and its engine measures the free memory. So it starts in its own turn.
    wait_for_gpu()
    logged = verl_job.train(setting.environment, folder, rows, settings, setting.peer_overrides)
    return medians([{name: metrics[key] for name, key in METRICS.items()} for metrics in logged])
