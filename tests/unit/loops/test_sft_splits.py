"""SFT's held-out rows are never trained on."""

import pytest
from support import ranks
from support.agents import make_config, write_tokenizer

from megatron_rl.chat.renderer import Renderer
from megatron_rl.data.holdout import load_splits
from megatron_rl.loops.sft_splits import load_sft_splits
from megatron_rl.run.defaults import with_defaults
from model_bridges.errors import UserError

ROWS = [{"prompt": f"Question {number}", "answer": "A"} for number in range(10)]


def origins(folder, train, held_out=None, data=None, **sections):
    """Return the config, and the line numbers of each split."""
    data = {"train": str(ranks.write_lines(folder / "train.jsonl", train)), **(data or {})}
    if held_out:
        data["eval"] = str(ranks.write_lines(folder / "test.jsonl", held_out))
    config = with_defaults(make_config(write_tokenizer(folder), data=data, **sections), "sft")
    sets = load_sft_splits(config, Renderer(folder, config.data, 1000), 1000)
    return config, {split: [int(origin.split()[-1]) for origin, _ in sets[split][""]] for split in sets}


@pytest.mark.parametrize("holdout", [3, 0.3])
def test_holdout_takes_the_rows_that_it_takes_for_rl(tmp_path, holdout):
    config, lines = origins(tmp_path, ROWS, data={"holdout": holdout})
    assert len(lines["eval"]) == 3 and sorted(lines["train"] + lines["eval"]) == list(range(1, 11))
    assert lines["eval"] == [int(task.origin.split()[-1]) for task in load_splits(config.data, ["eval"])["eval"]]


def test_a_repeat_of_a_held_out_row_is_not_trained(tmp_path):
    _, lines = origins(tmp_path, ROWS * 2, data={"holdout": 3})
    assert {line % 10 for line in lines["train"]} == set(range(10)) - {line % 10 for line in lines["eval"]}


def test_held_out_prompts_are_left_out_whatever_their_replies(tmp_path):
    held_out = [ROWS[1] | {"answer": "B", "system": "S"}]
    assert origins(tmp_path, ROWS[:3], held_out)[1]["train"] == [1, 3]
    assert origins(tmp_path, ROWS[:3], held_out, eval={"exclude_from_training": False})[1]["train"] == [1, 2, 3]
    assert origins(tmp_path, ROWS[:3], data={"eval": str(tmp_path / "train.jsonl")})[1]["train"] == [1, 2, 3]
    with pytest.raises(UserError, match=r"train\.jsonl .*test\.jsonl.*eval\.exclude_from_training"):
        origins(tmp_path, ROWS[:3], ROWS)


def test_tasks_that_differ_only_in_their_system_messages_are_not_the_same(tmp_path):
    rows = [{"system": f"Task {number}", "prompt": "Begin.", "answer": "A"} for number in range(3)]
    assert origins(tmp_path, rows, rows[:1])[1]["train"] == [2, 3]
