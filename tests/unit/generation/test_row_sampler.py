"""Scripted replies go through the sampler into a file, and `sft` must train on exactly those replies."""

import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pytest
from support.agents import make_config, write_tokenizer, xml_call
from support.ranks import write_lines

from megatron_rl.chat.renderer import Renderer
from megatron_rl.envs.episode import Crash
from megatron_rl.generation.row_sampler import MAX_CONSECUTIVE_FAILURES, RowSampler
from megatron_rl.generation.selection import Selection, Selector
from megatron_rl.generation.training_rows import TrainingRows
from megatron_rl.loops.sft_dataset import SFTDataset
from megatron_rl.records import Generation
from megatron_rl.rewards.arguments import RewardContext
from megatron_rl.rollout.collector import Sampling
from megatron_rl.run.collecting import make_collector

END = "<|im_end|>"


async def multiply(a: int, b: int):
    """Multiply two numbers."""
    return a * b


async def with_own_tools(episode):
    await episode.generate(tools=[multiply])
    await episode.call_tools()
    await episode.generate()


async def branching(episode):
    await episode.generate()
    for question in ("Sure?", "Why?"):
        await episode.generate([*episode.messages, {"role": "user", "content": question}])


async def unreliable(episode):
    fault = episode.task.columns["fault"]
    if fault == "early":
        raise Crash("has no server.")
    await episode.generate()
    if fault == "late":
        raise Crash("cannot read the reply.")
    if fault == "error":
        raise KeyError(fault)


class Job:
    """Samples each row once. The model gives the same replies in each episode, and one without `END` is truncated."""

    def __init__(self, folder, rows, replies, *, template="hermes", data=None, env=None):
        write_tokenizer(folder, template)
        self.out = folder / "out.jsonl"
        data = {"train": str(write_lines(folder / "rows.jsonl", rows)), **(data or {})}
        self.config = make_config(folder, data=data, env=env or {}, rewards=[])
        self.renderer = Renderer(folder, self.config.data, 1000)
        self.replies = replies
        self.in_flight = self.most_in_flight = 0
        self.selector = Selector(Selection(samples=1, keep="all", pass_rate=None), evidence={}, counts={})
        self.finished = asyncio.run(self._run(len(rows)))
        self.out.write_bytes(b"".join(line for row in self.finished for line in self.selector.lines(row)))
        self.lines = [json.loads(line) for line in self.out.read_bytes().splitlines()]

    async def _run(self, count):
        collector = make_collector(self.config, self.renderer, 9999, ["train"], needs_rewards=False, with_sft_rows=True)
        router = SimpleNamespace(pool=SimpleNamespace(slot=int), generate=self._say, sampled=0, starved=False)
        sampling = Sampling(1, 1.0, 1.0, 0, RewardContext())
        rows = TrainingRows(collector, router, sampling, seed=0)
        self.sampler = RowSampler(rows.sample, iter(range(count)), router, rows_in_flight=4)
        finished = []
        while not self.sampler.is_done:
            finished += await self.sampler.poll()
        return finished

    async def _say(self, request, slot):
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(0)
        self.in_flight -= 1
        text = self.replies[request.seed >> 32]
        tokens = np.array(self.renderer.encode(text), np.int32)
        return Generation(tokens, np.zeros(len(tokens), np.float32), truncated=not text.endswith(END))

    def sft_sequences(self):
        """Read the file with the config that made it, less the environment."""
        config = make_config(self.out.parent, data=self.config.data.model_dump() | {"train": str(self.out)})
        dataset = SFTDataset(config, "train", self.renderer, 9999)
        dataset.agree()
        return [sequence for index in range(len(dataset)) for sequence in dataset[index][1]]

    def trained_text(self):
        return "".join(self.renderer.spelled(each.token_ids[each.loss_mask]) for each in self.sft_sequences())


@pytest.mark.parametrize("env", [{"name": "tool_use", "tools": [f"{__name__}:multiply"]}, None])
def test_sft_trains_on_the_sampled_reasoning_and_calls(tmp_path, env):
    replies = [f"I need the tool.\n</think>\n\n{xml_call('multiply', a=6, b=7)}{END}", f"Done.\n</think>\n\n42{END}"]
    env = env or {"name": f"{__name__}:with_own_tools"}
    rows = [{"question": "6 * 7?", "answer": "old"}]
    job = Job(tmp_path, rows, replies, template="4B", data={"enable_thinking": True}, env=env)
    (line,) = job.lines
    _, call, result, answer = line["messages"]
    assert call["reasoning_content"] == "I need the tool."
    assert call["tool_calls"] == [{"type": "function", "function": {"name": "multiply", "arguments": {"a": 6, "b": 7}}}]
    assert result == {"role": "tool", "content": "42"}
    assert answer == {"role": "assistant", "content": "42", "reasoning_content": "Done."}
    assert job.trained_text() == "".join(replies)
    assert "Multiply two numbers." in job.renderer.spelled(job.sft_sequences()[0].token_ids)


def test_sft_trains_on_a_json_call_and_reasoning_in_the_text(tmp_path):
    call = '<tool_call>{"name": "multiply", "arguments": {"a": 6, "b": 7}}</tool_call>'
    replies = [f"<think>\nHm.\n</think>\n\n{call}{END}", f"42{END}"]
    job = Job(tmp_path, [{"question": "6 * 7?"}], replies, env={"name": f"{__name__}:with_own_tools"})
    assert job.lines[0]["messages"][1]["tool_calls"]
    assert job.trained_text() == "".join(replies)


OLD_TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "old"}]


@pytest.mark.parametrize(
    ("row", "data"),
    [
        ({"question": "Q", "answer": "old", "solution": "old"}, {}),
        ({"text": "Q", "gold": "old"}, {"prompt_key": "text", "answer_key": "gold"}),
        ({"prompt": [*OLD_TURNS, {"role": "user", "content": "Q"}], "response": "old"}, {}),
        ({"messages": OLD_TURNS}, {}),
        ({"instruction": "Q", "input": "R", "output": "old", "history": [["Hi", "old"]]}, {}),
        ({"question": "Q", "choices": ["x", "y"], "answer": "y", "label": 0}, {}),
        ({"prompt": "Q", "chosen": "old", "rejected": "older"}, {}),
    ],
)
def test_sft_trains_on_the_sampled_reply_whatever_else_the_row_has(tmp_path, row, data):
    job = Job(tmp_path, [row], [f"B{END}"], data=data)
    (line,) = job.lines
    assert {name: line.get(f"original_{name}", line[name]) for name in row} == row
    assert (line["reward"], line["pass_rate"]) == (None, None)
    assert job.trained_text() == f"B{END}"
    (sequence,) = job.sft_sequences()
    assert sequence.token_ids[~sequence.loss_mask].tolist() == job.renderer.context(line["messages"][:-1], [])


def test_each_reply_of_a_branching_episode_is_trained_once(tmp_path):
    replies = [f"first{END}", f"yes{END}", "cut off"]
    job = Job(tmp_path, [{"prompt": "Q"}], replies, env={"name": f"{__name__}:branching"})
    assert len(job.lines) == 2
    assert job.trained_text() == "".join(replies)


@pytest.mark.parametrize(("thinking", "reply"), [(True, "I still think"), (False, f"Hm.</think>42{END}")])
def test_reasoning_that_sft_would_refuse_is_left_out_and_counted(tmp_path, thinking, reply):
    job = Job(tmp_path, [{"prompt": "Q"}], [reply], template="4B", data={"enable_thinking": thinking})
    assert (job.lines, job.selector.counts["malformed_reasoning"]) == ([], 1)


def test_a_secret_does_not_reach_the_file(tmp_path, monkeypatch):
    secret = "made-up-key-0123456789"
    monkeypatch.setenv("JUDGE_API_KEY", secret)
    job = Job(tmp_path, [{"prompt": "Q", "note": {"key": secret}}], [f"It is {secret}{END}"])
    assert len(job.lines) == 1
    assert secret not in job.out.read_text()


def test_a_failing_row_costs_no_other_and_few_are_in_flight(tmp_path):
    faults = ["none", "early", "late", "error", *["none"] * 20]
    rows = [{"prompt": "Q", "id": number, "fault": fault} for number, fault in enumerate(faults)]
    job = Job(tmp_path, rows, [f"A{END}"], env={"name": f"{__name__}:unreliable"})
    assert sorted(row.number for row in job.finished) == [0, 2, *range(4, 24)]
    assert sorted(line["id"] for line in job.lines) == [0, *range(4, 24)]
    assert job.selector.counts["crashed"] == 1
    assert "rows.jsonl line 4" in str(job.sampler.first_failure)
    assert job.most_in_flight == 4


def test_sampling_stops_if_every_row_fails(tmp_path):
    job = Job(tmp_path, [{"prompt": "Q", "fault": "error"}] * 99, [f"A{END}"], env={"name": f"{__name__}:unreliable"})
    assert job.sampler.failed_rows == MAX_CONSECUTIVE_FAILURES


def test_places_are_refilled_once_a_quarter_is_free_without_waiting_for_the_long_rows(monkeypatch):
    monkeypatch.setattr("megatron_rl.generation.row_sampler.POLL_SECONDS", 3600)
    started = []

    async def sample(number):
        started.append(number)
        if number == 1:
            await asyncio.sleep(0.05)
        elif number > 1:
            await asyncio.Event().wait()
        return SimpleNamespace(number=number)

    async def poll_twice():
        sampler = RowSampler(sample, iter(range(20)), None, rows_in_flight=8)
        await sampler.poll()
        rows = await asyncio.wait_for(sampler.poll(), timeout=60)
        await asyncio.sleep(0)
        sampler.cancel()
        return [row.number for row in rows]

    assert asyncio.run(poll_twice()) == [0, 1]
    assert started == list(range(10))
