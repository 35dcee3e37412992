"""The `generate` command on the tiny model: its file, a kill, a reward's error, and what it refuses."""

import json
import time
from collections import Counter

import pytest
from support.ranks import TIMEOUT, cli, read_lines, start, write_lines

import megatron_rl
from megatron_rl.data import tasks

ROWS = 24
SAMPLES = 3
REWARD = '''
import asyncio, os

async def by_id(response, id):
    """Every third row is wrong. Row 5 hangs or fails if the test says so."""
    if id == 5 and os.environ.get("FAULT") == "hang":
        await asyncio.sleep(1000)
    if id == 5 and os.environ.get("FAULT") == "error":
        raise ValueError("no luck")
    return float(id % 3 > 0)
'''
CRASHING_AGENT = """
import json

async def play(episode):
    await episode.generate()
    if episode.task.columns["id"] == 5:
        json.loads("a reply that cannot be parsed")
"""
CORRECT_ROWS = {row: SAMPLES for row in range(ROWS) if row % 3}


@pytest.fixture
def config(tmp_path):
    rows = [{"id": row, "question": f"{row}+1?", "answer": "99999"} for row in range(ROWS)]
    write_lines(tmp_path / "rows.jsonl", rows)
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "config.yaml").write_text(
        "model: {path: 'builtin:tiny', dtype: float32}\n"
        f"data: {{train: {tmp_path / 'rows.jsonl'}, prompt_key: question, answer_key: answer}}\n"
        f"rewards: ['{tmp_path / 'reward.py'}:by_id']\n"
        f"rollout: {{engine: transformers, prompts_per_step: 4, group_size: {SAMPLES}, max_new_tokens: 4}}\n"
        f"output_dir: {tmp_path / 'run'}\n"
    )
    return tmp_path / "config.yaml"


def counts_of(finished):
    return json.loads(next(line for line in finished.succeeded().output.splitlines() if line.startswith('{"rows"')))


def test_two_ranks_are_killed_and_one_resumes(config, tmp_path):
    out = tmp_path / "out.jsonl"
    command = ("generate", config, "--out", out, "--keep", "correct")
    log = tmp_path / "log"
    log.touch()
    processes = start(command, log, ranks=2, env={"FAULT": "hang"})
    try:
        deadline = time.monotonic() + TIMEOUT
        while not out.exists() or out.read_bytes().count(b"\n") < 5 * SAMPLES:
            assert time.monotonic() < deadline, log.read_text()
            assert processes[0].is_alive(), log.read_text()
            time.sleep(0.01)
        cli(*command).refused(out, "Another job")
    finally:
        for process in processes:
            process.kill()
            process.join()
    earlier = out.read_bytes().splitlines()[:SAMPLES]
    out.write_bytes(out.read_bytes()[:-10])

    counts = counts_of(cli(*command))
    lines = read_lines(out)
    assert Counter(line["id"] for line in lines) == CORRECT_ROWS
    assert out.read_bytes().splitlines()[:SAMPLES] == earlier
    assert (counts["rows"], counts["samples"], counts["lines"]) == (ROWS, ROWS * SAMPLES, len(lines))
    for line in lines:
        assert line.keys() == {"id", "question", "answer", "messages", "reward", "pass_rate"}
        assert line["messages"][0] == {"role": "user", "content": f"{line['id']}+1?"}
        assert (line["reward"], line["pass_rate"]) == (1, 1)

    content = out.read_bytes()
    assert counts_of(cli(*command)) == counts
    with (tmp_path / "rows.jsonl").open("a") as rows:
        rows.write('{"id": 99, "question": "1?", "answer": "1"}\n')
    cli(*command, "--samples", 2, "rollout.temperature=0.5").refused("data.train", "--samples", "rollout.temperature")
    assert out.read_bytes() == content


def test_a_reward_error_costs_one_row_until_two_ranks_resume(config, tmp_path):
    out = tmp_path / "out.jsonl"
    command = ("generate", config, "--out", out, "--pass-rate", "0.5:1")
    cli(*command, env={"FAULT": "error"}).refused("rows.jsonl line 6", "no luck")
    assert Counter(line["id"] for line in read_lines(out)) == {row: SAMPLES for row in CORRECT_ROWS if row != 5}

    (tmp_path / "reward.py").write_text(f"{REWARD}\n# Fixed.\n")
    assert "reward.py" in cli(*command, "data.max_video_seconds=9999", ranks=2).succeeded().output
    assert Counter(line["id"] for line in read_lines(out)) == CORRECT_ROWS


def generate_without_rewards(folder):
    settings = {
        "model": {"path": "builtin:tiny", "dtype": "float32"},
        "data": {"train": write_lines(folder / "plain.jsonl", [{"question": f"{n}?"} for n in range(4)])},
        "rollout": {"engine": "transformers", "max_new_tokens": 4},
        "output_dir": folder / "run",
    }
    return megatron_rl.generate(settings, out=folder / "out.jsonl", samples=2)


def test_the_python_api_needs_no_reward_and_sft_trains_on_its_file(config, tmp_path, on_ranks):
    counts = on_ranks(1, generate_without_rewards, tmp_path)
    lines = read_lines(tmp_path / "out.jsonl")
    assert counts["lines"] == len(lines) == 8
    assert {(line["reward"], line["pass_rate"]) for line in lines} == {(None, None)}
    settings = (f"data.train={tmp_path / 'out.jsonl'}", "sft.batch_size=8", "train.steps=1")
    cli("sft", config, *settings).succeeded()


def test_what_cannot_work_is_refused_and_leaves_no_file(config, tmp_path):
    theirs = write_lines(tmp_path / "theirs.jsonl", [{"mine": 1}])
    cli("generate", config, "--out", theirs).refused(theirs)
    assert read_lines(theirs) == [{"mine": 1}]

    command = ("generate", config, "--out", tmp_path / "out.jsonl")
    cli(*command, "--keep", "best", "rewards=[]").refused("rewards")
    assert not list(tmp_path.glob("out.*"))


def test_an_adapter_samples_as_its_merged_model_does(config, tmp_path):
    lora = tmp_path / "lora"
    training = ("model.lora_rank=4", "optimizer.lr=0.02", "sft.batch_size=8", "train.steps=3")
    cli("sft", config, *training, f"output_dir={lora}").succeeded()

    def replies(name, *settings):
        out = tmp_path / f"{name}.jsonl"
        cli("generate", config, "--out", out, "--samples", 1, "rollout.top_k=1", *settings).succeeded()
        return {line["id"]: line["messages"][-1]["content"] for line in read_lines(out)}

    adapted = replies("adapted", f"model.adapter={lora}")
    assert adapted == replies("merged", f"model.path={lora / 'hf'}")
    assert adapted != replies("base")
    cli("generate", config, "--out", tmp_path / "adapted.jsonl").refused("model.adapter")


def test_every_set_of_a_mix_is_sampled_without_its_held_out_rows(config, tmp_path):
    rows = read_lines(tmp_path / "rows.jsonl")
    parts = {"a": rows[:4], "b": rows[4:7], "held_out": rows[2:3]}
    a, b, held_out = (write_lines(tmp_path / f"{name}.jsonl", part) for name, part in parts.items())
    mix = f"data.mix={{a: {{train: {a}, eval: {held_out}}}, b: {{train: {b}, weight: 9, rewards: []}}}}"
    out = tmp_path / "out.jsonl"
    cli("generate", config, "--out", out, "--samples", 1, "data.train=null", mix).succeeded()
    rewards = sorted((line["id"], line["reward"]) for line in read_lines(out))
    assert rewards == [(0, 0), (1, 1), (3, 0), (4, None), (5, None), (6, None)]


def note_each_read():
    """Run in a forked command. It prints a line whenever a data source is opened."""
    open_source = tasks.open_source

    def open_and_note(source, split, config):
        print(f"Opened for {split}.", flush=True)
        return open_source(source, split, config)

    tasks.open_source = open_and_note


def test_the_data_is_read_once_although_it_decides_the_default_reward(tmp_path):
    rows = write_lines(tmp_path / "plain.jsonl", [{"question": f"{n}?"} for n in range(2)])
    (tmp_path / "config.yaml").write_text(
        "model: {path: 'builtin:tiny', dtype: float32}\n"
        f"data: {{train: {rows}}}\n"
        "rollout: {engine: transformers, max_new_tokens: 4}\n"
        f"output_dir: {tmp_path / 'run'}\n"
    )
    finished = cli("generate", tmp_path / "config.yaml", "--out", tmp_path / "out.jsonl", prepare=note_each_read)
    assert finished.succeeded().output.count("Opened for train.") == 1
    assert {line["reward"] for line in read_lines(tmp_path / "out.jsonl")} == {None}


def test_a_crash_is_explained_by_what_generate_does_with_it(config, tmp_path):
    (tmp_path / "agent.py").write_text(CRASHING_AGENT)
    out = tmp_path / "out.jsonl"
    finished = cli("generate", config, "--out", out, f"env.name={tmp_path / 'agent.py'}:play")
    assert counts_of(finished)["crashed"] == SAMPLES
    assert {line["id"] for line in read_lines(out)} == set(range(ROWS)) - {5}
    assert finished.output.count("gives no line") == 1
    # These belong to training, which has groups, metrics and a folder of rollouts.
    assert not [words for words in ("lowest reward", "crashed_frac", "rollouts/") if words in finished.output]
