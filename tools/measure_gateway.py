"""Measure the gateway's overhead, by running the same episodes natively and through it. docs/agents.md has results.

    python tools/measure_gateway.py throughput [--size 4B] [--episodes 512] [--turns 8] [--tokens 256]
    python tools/measure_gateway.py growth

With `--size`, a model of that shape with random weights samples on the real engine. Without, a stand-in for the
engine gives every sequence one token per `--token-seconds`, however many there are, like a GPU with spare capacity.
"""

import asyncio
import contextlib
import functools
import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import torch
import typer
from benchmarks import models

from megatron_rl.config import Config
from megatron_rl.config.loading import validate
from megatron_rl.engines.placement import place
from megatron_rl.engines.router import Router
from megatron_rl.envs import Episode
from megatron_rl.planning.memory import Footprint
from megatron_rl.records import Generation, Request
from megatron_rl.rewards.arguments import RewardContext
from megatron_rl.rollout.collector import Collector, Sampling
from megatron_rl.run.collecting import make_collector, make_renderer
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.random_weights import RandomTensors
from model_bridges.runtime import distributed
from model_bridges.runtime.optional import hide_unusable_packages
from model_bridges.weights import StoredWeights

GROUP_SIZE = 8
OBSERVATION = " ".join(["7"] * 32)
TEMPLATE = "{% for message in messages %}1 {{ message.content }} <end> {% endfor %}{{ '2 ' * add_generation_prompt }}"
PROGRAM = f"""
import json, sys, openai
messages = json.load(sys.stdin)["messages"]
client = openai.OpenAI()
for _ in range(int(sys.argv[1])):
    reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message
    messages += [reply.model_dump(), {{"role": "user", "content": {OBSERVATION!r}}}]
"""
PRELOAD = ["openai.resources.chat.completions.completions", "httpcore2"]
app = typer.Typer(add_completion=False)


async def native(episode: Episode) -> None:
    """Play an episode without the gateway."""
    while episode.turns_left:
        await episode.generate()
        episode.observe(OBSERVATION)


async def client(episode: Episode) -> None:
    """Play an episode through the gateway, with the `openai` client."""
    endpoint = await episode.endpoint()
    messages = episode.messages
    openai_client = _openai_client(endpoint.base_url).with_options(api_key=endpoint.api_key)
    while episode.turns_left:
        completion = await openai_client.chat.completions.create(model="policy", messages=messages)
        reply = completion.choices[0].message
        messages += [reply.model_dump(), {"role": "user", "content": OBSERVATION}]


async def http(episode: Episode) -> None:
    """Play an episode through the gateway, with bare HTTP requests."""
    endpoint = await episode.endpoint()
    messages = episode.messages
    async with aiohttp.ClientSession(headers={"x-api-key": endpoint.api_key}) as session:
        while episode.turns_left:
            async with session.post(f"{endpoint.base_url}/chat/completions", json={"messages": messages}) as response:
                reply = (await response.json())["choices"][0]["message"]
            messages += [reply, {"role": "user", "content": OBSERVATION}]


@functools.cache
def _openai_client(url: str) -> Any:
    import openai

    return openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0)


class PacedEngine:
    """A stand-in for an engine, which returns random tokens after a fixed time per token."""

    def __init__(self, token_seconds: float) -> None:
        self._token_seconds = token_seconds

    async def generate(self, request: Request, slot: int) -> Generation:
        await asyncio.sleep(request.max_new_tokens * self._token_seconds)
        ids = np.random.default_rng(request.seed).integers(10, 900, request.max_new_tokens, np.int32)
        return Generation(ids, np.zeros(len(ids), np.float32), truncated=True)


class Bench:
    """A model, data and an agent program in `folder`, on which episodes of `tokens` tokens per turn are timed."""

    def __init__(self, folder: Path, size: str | None, tokens: int) -> None:
        self._folder = folder
        self._size = size
        self._tokens = tokens
        models.write_config(folder, size or "tiny")
        models.write_tokenizer(folder, size or "tiny")
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        (folder / "agent.py").write_text(PROGRAM)
        with (folder / "rows.jsonl").open("w") as rows:
            for seed in range(256):
                words = np.random.default_rng(seed).integers(10, 900, 256)
                print(json.dumps({"prompt": " ".join(map(str, words))}), file=rows)
        self._source = HFCheckpoint(folder, RandomTensors(folder))

    def config(self, kind: str, turns: int) -> Config:
        """Return the config for one kind of episode: `program`, or the name of an environment in this file."""
        program = {"command": f"python {self._folder / 'agent.py'} {turns}", "preload": PRELOAD, "concurrency": 4096}
        env = {"name": "agent", "options": program} if kind == "program" else {"name": f"{__name__}:{kind}"}
        values = {
            "model": {"path": str(self._folder), "dtype": "bfloat16" if torch.cuda.is_available() else "float32"},
            "data": {"train": str(self._folder / "rows.jsonl")},
            "env": env | {"max_turns": turns, "max_turn_tokens": self._tokens},
            "rewards": ["format"],
            "rollout": {"max_new_tokens": turns * (self._tokens + 48), "ignore_eos": True},
            "output_dir": str(self._folder / "run"),
        }
        return validate(Config, values, (), "the benchmark")

    def collector(self, config: Config) -> Collector:
        return make_collector(config, make_renderer(config, self._source), 1 << 18, ("train",))

    @contextlib.asynccontextmanager
    async def engine(self, episodes: int, turns: int, token_seconds: float) -> AsyncIterator[Any]:
        """Start the real engine if the model has a size, and otherwise a `PacedEngine`."""
        if self._size is None:
            yield PacedEngine(token_seconds)
            return
        distributed.join()
        config = self.config("native", turns)
        demand = self.collector(config).demand(episodes, routes=False)
        placement = place(config.rollout, self._source, config.model.dtype, demand, Footprint())
        with Router(placement, config.rollout, config.output_dir, 0) as router:
            await router.started()
            await router.load_weights(StoredWeights(self._source, getattr(torch, config.model.dtype)), version=0)
            yield router

    async def measure(self, engine: Any, kind: str, episodes: int, turns: int) -> dict[str, Any]:
        """Time `episodes` concurrent episodes, after one warm-up episode that pays for the imports."""
        collector = self.collector(self.config(kind, turns))
        (data_set,) = collector.sets["train"]
        prompts = list(collector.prompts(data_set, data_set.tasks[: 1 + episodes // GROUP_SIZE]))

        async def play(index: int, size: int) -> list[Any]:
            sampling = Sampling(group_size=size, temperature=1.0, top_p=1.0, top_k=0, reward_context=RewardContext())
            return await collector.rollout(engine, index, prompts[index], sampling, [index])

        await play(0, size=1)
        start = time.perf_counter()
        cpu_start = time.process_time()
        groups = await asyncio.gather(*(play(index, GROUP_SIZE) for index in range(1, len(prompts))))
        seconds = time.perf_counter() - start
        cpu_seconds = time.process_time() - cpu_start

        trajectories = [trajectory for group in groups for trajectory in group]
        all_complete = all(trajectory.turns == turns and trajectory.scored for trajectory in trajectories)
        if len(trajectories) != episodes or not all_complete:
            notes = [trajectory.notes for trajectory in trajectories if trajectory.notes]
            sys.exit(f"Not every {kind} episode is one sequence of {turns} turns. {notes[:1]}")
        tokens = sum(trajectory.sampled_tokens for trajectory in trajectories)
        return {
            "kind": kind,
            "turns": turns,
            "tokens_per_second": round(tokens / seconds, 1),
            "rank_cpu_ms_per_turn": round(1000 * cpu_seconds / episodes / turns, 3),
        }


@app.command()
def throughput(
    size: str | None = None,
    episodes: int = 512,
    turns: int = 8,
    tokens: int = 256,
    token_seconds: float = 0.025,
    kinds: str = "native,http,client,program",
) -> None:
    """Print the tokens per second of each kind of episode.

    `native` uses no gateway. `http` is a bare client and `client` is the `openai` one, both in the rank's process.
    `program` starts one process per episode.
    """

    async def compare(bench: Bench) -> None:
        """Measure each kind on one engine, and print it with its speed relative to the first kind's."""
        async with bench.engine(episodes, turns, token_seconds) as engine:
            if size:
                await bench.measure(engine, "native", episodes, 1)  # The engine's kernels compile.
            baseline = None
            for kind in kinds.split(","):
                result = await bench.measure(engine, kind, episodes, turns)
                baseline = baseline or result["tokens_per_second"]
                result["of_the_first"] = round(result["tokens_per_second"] / baseline, 3)
                print(json.dumps(result), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(compare(Bench(Path(folder), size, tokens)))


@app.command()
def growth(tokens: int = 32) -> None:
    """Print the rank's CPU time per turn as episodes grow. Sampling takes no time, and the agent is not counted."""

    async def compare(bench: Bench) -> None:
        for kind in ("native", "program"):
            for turns in (20, 50, 100, 200):
                result = await bench.measure(PacedEngine(0), kind, GROUP_SIZE, turns)
                del result["tokens_per_second"]
                print(json.dumps(result), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(compare(Bench(Path(folder), size=None, tokens=tokens)))


if __name__ == "__main__":
    hide_unusable_packages()
    app()
