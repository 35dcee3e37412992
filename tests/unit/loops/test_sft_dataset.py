"""Conversations as sequences with a loss on the replies."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ranks
from support.agents import Stage, write_tokenizer

from megatron_rl.chat.replies import split_reply
from megatron_rl.config import DataConfig
from megatron_rl.data.conversations import read_sft_row
from megatron_rl.loops.sft_dataset import SFTDataset
from model_bridges.errors import UserError


def chat(*texts, roles=("user", "assistant")):
    return [{"role": roles[index % len(roles)], "content": text} for index, text in enumerate(texts)]


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
RETOOL = chat(
    "Write <code> and read <interpreter>.\n*user question:*\nWhat is 6 * 7? End with <answer>\n\\boxed{}\n</answer>",
    "First:\n<code>\n```python\nx = 6\nprint(x)\n```\n</code>\n<interpreter>6</interpreter>\nThen\n<code>\n```python\n"
    "print(6 * 7)\n```\n</code>\n<interpreter>\n42\n</interpreter>\nSo:\n<answer>\n\\boxed{42}\n</answer>",
)


def read(folder, path, template="4B", thinking=False):
    stage = Stage(write_tokenizer(folder, template), thinking=thinking)
    config = stage.config.model_copy(update={"data": DataConfig(train=str(path))})
    return stage.tokenizer, SFTDataset(config, "train", stage.renderer, 100_000)[0][1]


def test_retool_rows_become_tool_calls(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"messages": RETOOL}]), tmp_path / "retool.parquet")
    tokenizer, trajectory = read(tmp_path, tmp_path / "retool.parquet")
    replies = tokenizer.decode(trajectory.token_ids[trajectory.loss_mask]).split("<|im_end|>")
    assert [call.arguments for call in split_reply("".join(replies)).calls] == [
        {"code": "x = 6\nprint(x)"},
        {"code": "print(6 * 7)"},
    ]
    assert replies[0].startswith("First:\n\n<tool_call>\n<function=code_interpreter>")
    assert replies[2:] == ["So:\n\n\\boxed{42}", ""]
    given = tokenizer.decode(trajectory.token_ids[~trajectory.loss_mask])
    assert '"name": "code_interpreter"' in given and "<tool_response>\n42\n</tool_response>" in given
    assert "user\nWhat is 6 * 7?" in given and "<code>" not in given


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Q", "A")},
        {"messages": chat("Q", "A", "thanks")},
        {"messages": json.dumps(chat("Q", "A"))},
        {"prompt": "Q", "completion": "A"},
        {"prompt": chat("Q"), "completion": chat("A", roles=["assistant"])},
        {"problem": "Q", "solution": "A", "answer": "4"},
    ],
)
def test_shapes_of_rows(row):
    assert read_sft_row(row, DataConfig()).messages == chat("Q", "A")


def test_a_prompt_that_only_resembles_retools_is_left_whole():
    messages = chat("Context.\n**user question:** Q", "<answer><code>x</code></answer>")
    assert read_sft_row({"messages": messages}, DataConfig()).messages == messages


def test_a_null_argument_is_kept_unless_parquet_made_it_up(tmp_path):
    def row(**arguments):
        return {"messages": [*chat("Q"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]}

    pq.write_table(pa.Table.from_pylist([row(a=1), row(b=2)]), tmp_path / "a.parquet")
    ranks.write_lines(tmp_path / "a.jsonl", [row(a=1, b=None)])
    for name, expected in (("a.parquet", {"a": 1}), ("a.jsonl", {"a": 1, "b": None})):
        tokenizer, trajectory = read(tmp_path, tmp_path / name, "hermes")
        assert split_reply(tokenizer.decode(trajectory.token_ids[trajectory.loss_mask])).calls[0].arguments == expected


def test_calls_and_tools_may_be_json_text():
    as_text = CALL | {"function": {"name": "add", "arguments": '{"a": 1}'}, "id": "x"}
    reply = {"role": "assistant", "content": None, "tool_calls": [as_text]}
    conversation = read_sft_row({"messages": [*chat("Q"), reply], "tools": '[{"name": "add"}]'}, DataConfig())
    assert conversation.messages[1] == {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert conversation.tools == [{"name": "add"}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q"}, "no reply to learn from"),
        ({"messages": chat("A", "Q", roles=["assistant", "user"])}, "before any user message"),
        ({"messages": chat("Q", "<think>Hm.</think>A")}, "data.enable_thinking=true"),
        ({"messages": chat("Q", "<code>1</code><interpreter>1")}, "</interpreter> is missing"),
        ({"messages": [*chat("Q"), {"role": "assistant", "tool_calls": [{}]}]}, "needs a `name`"),
        ({"messages": [*chat("Q"), {"role": "assistant", "text": "A"}]}, "neither `content` nor"),
        ({"messages": chat("Q", "A"), "tools": "[add"}, "tools that are not JSON"),
        ({"prompt": "Q", "completion": [{"role": "bot", "content": "A"}]}, "role"),
    ],
)
def test_a_bad_row_is_named_at_the_start(tmp_path, row, message):
    with pytest.raises(UserError, match=f"bad.jsonl line 2 .*{message}"):
        read(tmp_path, ranks.write_lines(tmp_path / "bad.jsonl", [{"messages": chat("Q", "A")}, row]))
