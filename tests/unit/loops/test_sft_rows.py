"""An SFT row is trained as what it says, or refused."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ranks
from support.agents import Stage, json_call, make_config, write_tokenizer
from transformers import AutoTokenizer

from megatron_rl.chat.renderer import Renderer
from megatron_rl.config import DataConfig
from megatron_rl.data import load_tasks
from megatron_rl.data.demonstrations import read_sft_row
from megatron_rl.data.rows import RowError
from megatron_rl.loops.sft_dataset import SFTDataset
from megatron_rl.records import Group
from megatron_rl.rollout.recording import write_rollouts
from model_bridges.errors import UserError
from unit.loops.test_sft_dataset import CALL, chat

WITHOUT_CALLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def dataset_of(folder, rows, template="hermes", **data):
    """`rows` is a file, or the rows of one."""
    path = ranks.write_lines(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    config = make_config(write_tokenizer(folder, template), data={"train": str(path), **data})
    return SFTDataset(config, "train", Renderer(folder, config.data, 1000), 100_000)


def prompts_and_replies(sequences):
    pairs = []
    for sequence in sequences:
        edges = np.flatnonzero(np.diff(np.concatenate([[0], sequence.loss_mask, [0]]))).reshape(-1, 2)
        pairs += [(sequence.token_ids[:a].tolist(), sequence.token_ids[a:b].tolist()) for a, b in edges]
    return pairs


def calls(*pairs):
    made = [{"id": call_id, "function": {"name": name, "arguments": "{}"}} for call_id, name in pairs]
    return {"role": "assistant", "content": None, "tool_calls": made}


def result(text, **keys):
    return {"role": "tool", "content": text, **keys}


@pytest.mark.parametrize(
    ("template", "thinking"),
    [
        ("4B", False),
        ("4B", True),
        ("0.8B", None),
        ("hermes", None),
        ("Qwen3.6-27B", True),
        ("Qwen3.8-27B", True),
    ],
)
def test_each_reply_is_trained_once_in_the_context_that_a_server_gives_it(tmp_path, template, thinking):
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    messages = [
        *chat("One?", "1", "Two?"),
        call,
        result("2"),
        *chat("It is 2.", "Three?", "3", roles=["assistant", "user"]),
    ]
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if thinking:
        for index in replies:
            messages[index]["reasoning_content"] = f"Thought {index}."
    _, sequences = dataset_of(tmp_path, [{"messages": messages}], template, enable_thinking=thinking)[0]

    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    options = {} if thinking is None else {"enable_thinking": thinking}
    for index, (prompt, reply) in zip(replies, prompts_and_replies(sequences), strict=True):
        served = tokenizer.apply_chat_template(
            messages[:index], add_generation_prompt=True, return_dict=False, **options
        )
        assert prompt == served
        whole = tokenizer.apply_chat_template(messages[: index + 1], tokenize=False, **options)
        assert tokenizer.decode(prompt + reply) + "\n" == whole
    # Qwen3.8's template keeps earlier reasoning, so each prompt continues the one before.
    assert (len(sequences) == 1) == (template in ("hermes", "Qwen3.8-27B"))


@pytest.mark.parametrize(
    "turns",
    [
        [calls(("a", "f"), ("b", "f")), result("second", tool_call_id="b"), result("first", tool_call_id="a")],
        [calls((0, "f"), (1, "f")), result("second", tool_call_id=1), result("first", tool_call_id=0)],
        [calls((None, "f"), (None, "g")), result("second", name="g"), result("first", name="f")],
        [calls(("a", "f")), calls(("b", "f")), result("second", tool_call_id="b"), result("first", tool_call_id="a")],
        [calls(("a", "f"), ("a", "f")), result("first", tool_call_id="a"), result("second", tool_call_id="a")],
        [calls(("a", "f"), ("b", "g")), result("first"), result("second")],
    ],
    ids=["ids", "numbers", "names", "a_message_for_each_call", "one_id_for_all", "no_ids"],
)
def test_results_follow_the_order_of_their_calls(tmp_path, turns):
    row = {"messages": [*chat("Q"), *turns, {"role": "assistant", "content": "A"}]}
    (task,) = load_tasks(str(ranks.write_lines(tmp_path / "a.jsonl", [row])), DataConfig(), "train")
    for messages in (read_sft_row(row, DataConfig()).messages, task.messages):
        assert [message["content"] for message in messages if message["role"] == "tool"] == ["first", "second"]


def replying(content, **keys):
    return {"messages": [*chat("Q"), {"role": "assistant", "content": content, **keys}]}


PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "completion": "B", "label": False}, "False.*`label`"),
        ({"prompt": "Q", "completion": "B", "Label": "FALSE"}, "`Label`"),
        ({"prompt": "Q", "completion": "B", "label": 0}, "`label`"),
        ({"prompt": "Q", "completion": "B", "labels": [True, False]}, "`labels`"),
        ({"conversations": SHAREGPT, "kto_tag": False}, "`kto_tag`"),
        (replying("B") | {"weight": 0.0}, "`weight`"),
        (replying("A") | {"history": [{"user": "Hi", "bot": "Yes?"}]}, "`history`"),
        (PAIR, "`chosen`.*`rejected`.*data.answer_key=chosen"),
        (PAIR | replying("B"), "`chosen`.*`rejected`"),
        (replying("A") | {"rejected_response": "B"}, "`rejected_response`"),
        (replying([{"type": "text", "value": "Rome"}]), "part.*assistant message.*Rome"),
        (replying([{"type": "text", "text": {"value": "Rome"}}]), "part.*assistant message"),
        (replying([{"type": "refusal", "refusal": "No."}]), "part.*assistant message"),
        (replying([{"type": "thinking", "value": "Hm."}, "A"]), "part.*assistant message"),
        (replying([{"type": "tool_use", "name": "f", "input": {}}]), "part.*assistant message"),
        ({"prompt": "Q", "completion": [{"type": "text", "value": "Rome"}]}, "part.*assistant message"),
        (
            {"messages": [*chat("Q"), calls(("a", "f"), ("b", "f")), result("2", tool_call_id="b"), *chat("R", "A")]},
            "calls a, b.*results.* b",
        ),
    ],
)
def test_a_row_that_would_be_trained_as_something_else_is_refused(row, message):
    with pytest.raises(RowError, match=message):
        read_sft_row(row, DataConfig())


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"conversations": SHAREGPT}, {}),
        ({"conversations": json.dumps(SHAREGPT)}, {}),
        ({"messages": SHAREGPT}, {}),
        ({"conversation": chat("Q", "A")}, {}),
        ({"instruction": "A title", "response": "A", "conversations": SHAREGPT}, {}),
        ({"prompt": "Q", "completion": "A", "label": True}, {}),
        ({"prompt": "Q", "completion": "A", "label": 0}, {"ignore_columns": ["label"]}),
        ({"prompt": "Q", "completion": "A", "Conversation": chat("X", "Y")}, {"ignore_columns": ["conversation"]}),
        (PAIR, {"answer_key": "chosen"}),
        (PAIR | {"chosen": chat("Q", "A")} | replying("B"), {"answer_key": "chosen"}),
        ({"chosen": chat("Q", "A"), "rejected": chat("Q", "B")}, {"prompt_key": "chosen"}),
        ({"prompt": "Q", "completion": {"role": "assistant", "content": "A"}}, {}),
        ({"prompt": "Q", "completion": json.dumps(chat("A", roles=["assistant"]))}, {}),
        ({"prompt": "Q", "completion": [{"type": "text", "text": "A"}]}, {}),
        ({"messages": chat([{"type": "input_text", "text": "Q"}], [{"type": "output_text", "text": "A"}])}, {}),
    ],
)
def test_other_shapes_of_one_exchange(row, keys):
    assert read_sft_row(row, DataConfig(**keys)).messages == chat("Q", "A")


def test_sharegpt_with_a_system_message_and_a_tool(tmp_path):
    turns = [
        {"from": "system", "value": "S"},
        {"from": "human", "value": "Q"},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
        {"from": "observation", "value": "2"},
        {"from": "gpt", "value": "A"},
    ]
    pq.write_table(pa.Table.from_pylist([{"conversations": turns}]), tmp_path / "a.parquet")
    _, (sequence,) = dataset_of(tmp_path, tmp_path / "a.parquet")[0]
    assert AutoTokenizer.from_pretrained(tmp_path).decode(sequence.token_ids) == (
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n"
        f"<|im_start|>assistant\n{json_call('f', a=1)}<|im_end|>\n"
        "<|im_start|>tool\n2<|im_end|>\n<|im_start|>assistant\nA<|im_end|>"
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<video>What falls?", "videos": ["a.mp4"]}, "`a.mp4` that is not a file"),
        ({"prompt": "Who speaks?", "audio": {"path": "a.wav"}}, "`audio`"),
        ({"prompt": "<video>What falls?", "clip": "a.mp4"}, "<video>"),
        ({"prompt": "Who speaks? <audio>"}, "<audio>"),
        ({"prompt": "<image>What is it?", "scan": "a.png"}, "<image>.*data.image_key"),
        ({"prompt": chat([{"type": "audio_url", "audio_url": {"url": "a.wav"}}, "Who?"])}, "audio in a message"),
        ({"prompt": [{"role": "user", "content": "Who?", "audio": "a.wav"}]}, "`audio`"),
        ({"prompt": chat([{"type": "file", "file": {}}, "Sum it up."])}, "part.*user message.*'file'"),
    ],
)
def test_a_medium_that_the_model_would_not_get_is_refused_by_both_commands(tmp_path, row, message):
    rows = [row | {"answer": "A"}]
    with pytest.raises(UserError, match=f"line 1 .*{message}"):
        dataset_of(tmp_path, rows)
    if isinstance(row["prompt"], str):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in (*tmp_path.glob("*.jsonl"), *tmp_path.glob("*.parquet")):
        with pytest.raises(UserError, match=message):
            load_tasks(str(path), DataConfig(), "train")


def test_a_question_about_html_is_no_video(tmp_path):
    rows = [{"prompt": "What does <video> do?", "videos": [], "answer": "It plays."}]
    assert len(dataset_of(tmp_path, rows)) == 1


def test_a_passage_that_the_model_would_never_see_is_refused(tmp_path):
    rows = [{"question": "Who came?", "context": "Ann came.", "answer": "Ann"}]
    with pytest.raises(UserError, match=r"`context`.*data\.ignore_columns=\[context\]"):
        dataset_of(tmp_path, rows)
    assert len(dataset_of(tmp_path, rows, ignore_columns=["context"])) == 1
    assert len(dataset_of(tmp_path, [rows[0] | {"question": "Ann came.\nWho came?"}])) == 1


@pytest.mark.parametrize(
    ("template", "turns"),
    [
        (WITHOUT_CALLS, [calls(("a", "f"))]),
        (
            WITHOUT_CALLS.replace("in messages", "in messages if m.role != 'tool'"),
            [*chat("Call", roles=["assistant"]), result("2")],
        ),
    ],
    ids=["calls", "results"],
)
def test_tool_use_is_refused_under_a_template_that_drops_it(tmp_path, template, turns):
    (tmp_path / "own.jinja").write_text(template)
    rows = [{"messages": [*chat("Q"), *turns, {"role": "assistant", "content": "A"}]}]
    with pytest.raises(UserError, match=r"line 1, .*<tool_call>.*data\.chat_template"):
        dataset_of(tmp_path, rows, chat_template=str(tmp_path / "own.jinja"))


def multiply(a: int, b: int) -> int:
    """Multiply two numbers."""
    return a * b


@pytest.mark.parametrize("step_advantage", ["broadcast", "per_step"])
def test_a_runs_own_lines_give_the_whole_conversation(tmp_path, step_advantage):
    env = {"name": "tool_use", "tools": [f"{__name__}:multiply"]}
    stage = Stage(write_tokenizer(tmp_path), env=env, algorithm={"step_advantage": step_advantage})
    script = [json_call("multiply", a=6, b=7), json_call("multiply", a=1, b=42), "\\boxed{42}"]
    path = tmp_path / "evals" / "step_0.jsonl"
    write_rollouts(path, 0, [Group("g", stage.play(script), answer="42")], with_tokens=False)

    config = stage.config.model_copy(update={"data": DataConfig(train=str(path))})
    dataset = SFTDataset(config, "train", stage.renderer, 100_000)
    pairs = [pair for row in range(len(dataset)) for pair in prompts_and_replies(dataset[row][1])]
    decode = stage.tokenizer.decode
    sampled = [(decode(prompt), decode(reply)) for prompt, reply in zip(stage.requests, stage.replies, strict=True)]
    assert [(decode(prompt), decode(reply)) for prompt, reply in pairs] == sampled

    if step_advantage == "per_step":
        path.write_text("".join(path.read_text().splitlines(keepends=True)[::2]))
        with pytest.raises(UserError, match=r"step_0\.jsonl line 2 .*earlier line"):
            SFTDataset(config, "train", stage.renderer, 100_000)


def test_a_recorded_reply_that_was_cut_off_teaches_no_stop(tmp_path):
    stage = Stage(write_tokenizer(tmp_path), rollout={"max_new_tokens": 3})
    path = tmp_path / "evals" / "step_0.jsonl"
    write_rollouts(path, 0, [Group("g", stage.play(["abcdef"], ["a"]), answer="42")], with_tokens=False)
    replies = [sequence.token_ids[sequence.loss_mask] for _, (sequence,) in dataset_of(tmp_path, path)]
    assert list(map(stage.tokenizer.decode, replies)) == ["abc", "a<|im_end|>"]


@pytest.mark.parametrize(
    "row",
    [
        replying("x " * 3_500_000),
        replying("", tool_calls=[{"name": "f", "arguments": {"a": "x " * 3_500_000}}]),
        replying("A") | {"tools": [{"name": "f", "description": "x " * 3_500_000}]},
    ],
    ids=["reply", "arguments", "description"],
)
def test_a_huge_row_is_refused_before_it_is_tokenized(tmp_path, monkeypatch, row):
    lengths = []
    encode = Renderer.encode
    monkeypatch.setattr(Renderer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    with pytest.raises(UserError, match=r"line 1 .*\d+ tokens.*sft\.max_tokens"):
        dataset_of(tmp_path, [row])
    assert max(lengths) < 1000
