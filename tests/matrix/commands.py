"""Turns a case into commands, and runs them."""

import contextlib
import functools

import numpy as np
from support import runs
from support.ranks import cli
from support.servers import serving, with_vllm

from matrix import factors, forked_vllm
from megatron_rl.engines import children
from megatron_rl.planning import gpu_memory
from megatron_rl.rollout import recording, replay

STEPS = 3
RESUMED_STEP = 2
# With a large epsilon, Adam's step follows the gradient's size and does not blow its rounding errors up.
COMMON = (
    "optimizer.eps=1e-3 optimizer.weight_decay=0.1 checkpoint.every=1 checkpoint.keep=0 data.max_prompt_tokens=256 "
    "data.train={rows} eval.max_prompts=2 sft.batch_size=5 preference.batch_size=5 rewards=matrix.inputs:reward "
    "rollout.prompts_per_step=3 rollout.group_size=3 algorithm.entropy_coef=0.02"
)


def without(case, names):
    """Return the case with the plainest value of the factors that have these names."""
    return {name: factors.plainest(name) if name in names else value for name, value in case.items()}


def plain(case):
    """Return the case without all that must not change its result."""
    neutral = {*factors.PARALLELISM, *factors.MEMORY, "resume", "rl_keys"}
    if case["dtype"] == "bfloat16":
        # Another layout or packing would round differently.
        neutral -= {*factors.PARALLELISM, "packing"}
        neutral -= {"resume"} if case["resume"] == "from_one_rank" else set()
    return without(case, neutral)


def settings_of(case, paths):
    texts = [COMMON, *(factors.ALL[factor][value] for factor, value in case.items())]
    if case.get("engine") != "replay":
        texts.append("data.eval={rows} eval.before_training=false")
    if case.get("schedule") in factors.ASYNCHRONOUS and case["centering"] == "off":
        # That is the default of such a run, but not of its replay.
        texts.append("algorithm.correction=truncate")
    return [setting.format(**paths) for text in texts for setting in text.split()]


def start(case, paths, run, *more, steps=STEPS):
    """Run the case's command once."""
    command = case.get("command", "train").partition("_")[0]
    settings = "data.eval=null", *settings_of(case, paths), f"output_dir={run}", f"train.steps={steps}", *more
    prepare = functools.partial(_prepare, case)
    return cli(command, runs.QUICKSTART, *settings, ranks=factors.ranks_of(case), prepare=prepare)


def train(case, paths, run, *more):
    """Train for all steps, with the case's server and resume. Return the output of the last command."""
    with contextlib.ExitStack() as stack:
        if case.get("engine") == "remote":
            settings = settings_of(case | {"engine": "vllm"}, paths)
            stack.enter_context(serving(run, *settings, *more, count=1, prepare=functools.partial(_prepare, case)))
        if case["resume"] != "off":
            first = without(case, factors.PARALLELISM if case["resume"] == "from_one_rank" else ())
            start(first, paths, run, *more, steps=RESUMED_STEP).succeeded()
        output = start(case, paths, run, *more).succeeded().output
    assert ("Resuming from" in output) == (case["resume"] != "off")
    assert ("nested checkpoints" in output) == (case["recompute"] == "nested")
    return output


def _prepare(case):
    """Set up each rank's process."""
    with_vllm()
    if factors.runs_vllm(case):
        children.spawn = forked_vllm.spawn
    if case["recompute"] == "nested":
        gpu_memory.available_bytes = lambda: 0
    if case.get("routes") == "on":
        _record_routes()


def _record_routes():
    """Add the engine's experts to recordings and replays. Without them, a replay would be another computation."""
    write_tokens = recording._tokens
    read_trajectory = replay._trajectory

    class Line(replay.Line):
        routes: list | None = None

    def write_with_routes(trajectory, *arguments):
        routes = {} if trajectory.routes is None else {"routes": trajectory.routes.tolist()}
        return write_tokens(trajectory, *arguments) | routes

    def read_with_routes(origin, line, vocab):
        trajectory = read_trajectory(origin, line, vocab)
        trajectory.routes = None if line.routes is None else np.array(line.routes, np.int16)
        return trajectory

    recording._tokens = write_with_routes
    replay.Line = Line
    replay._trajectory = read_with_routes
