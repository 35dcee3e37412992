import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from support import models, ranks, trainers
from support.agents import Stage, write_tokenizer

from megatron_rl.algorithms.loss import CrossEntropy
from megatron_rl.chat.calls import parse_calls
from megatron_rl.checkpoint.reader import open_model
from megatron_rl.cli.verification import comparison
from megatron_rl.config import DataConfig
from megatron_rl.data.conversations import read_sft_row
from megatron_rl.loops import sft
from megatron_rl.loops.sft_dataset import SFTDataset
from megatron_rl.run.starting import checked_layout
from megatron_rl.training.trainer import Trainer
from megatron_rl.training.update import Update
from megatron_rl.weight_sync.check import bare_name
from model_bridges.errors import UserError
from model_bridges.runtime import distributed


def chat(*texts, roles=("user", "assistant")):
    return [{"role": roles[index % len(roles)], "content": text} for index, text in enumerate(texts)]


WITH_TOOL = ("user", "assistant", "tool", "assistant")
CONVERSATIONS = [
    chat("12+30?", "42"),
    chat("12+30?", "41", "?", "42"),
    chat("1234567890" * 7, "12+34?", "46", "46" * 20, roles=WITH_TOOL),
    chat("7", "7", "8", "8", "9", "9"),
    chat("5+5?", "10"),
]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
RETOOL = chat(
    "Write <code> and read <interpreter>.\n*user question:*\nWhat is 6 * 7? End with <answer>\n\\boxed{}\n</answer>",
    "First:\n<code>\n```python\nx = 6\nprint(x)\n```\n</code>\n<interpreter>6</interpreter>\nThen\n<code>\n```python\n"
    "print(6 * 7)\n```\n</code>\n<interpreter>\n42\n</interpreter>\nSo:\n<answer>\n\\boxed{42}\n</answer>",
)


@pytest.fixture
def data(tmp_path):
    return ranks.write_lines(tmp_path / "chats.jsonl", [{"messages": messages} for messages in CONVERSATIONS])


def transformers_loss(folder):
    """With `labels`, on the template's own rendering, in which a reply lies between its two marks."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    tokenizer, batches = transformers.AutoTokenizer.from_pretrained(folder), []
    opens, closes = tokenizer.convert_tokens_to_ids(["<|assistant|>", "<|end|>"])
    for messages in CONVERSATIONS:
        ids = torch.tensor([tokenizer.apply_chat_template(messages, return_dict=False)])
        inside = ((ids == opens).cumsum(1) > (ids == closes).cumsum(1)).roll(1, 1)
        batches.append((ids, ids.where(inside, -100), int(inside.sum())))
    total = sum(count for *_, count in batches)
    loss = sum(model(ids, labels=labels).loss * count / total for ids, labels, count in batches)
    loss.backward()
    return loss.item(), {bare_name(name): p.grad for name, p in model.named_parameters() if p.grad is not None}


def sft_errors(folder, settings):

    distributed.join()
    config, source = sft.without_rl(trainers.make_config(folder, settings)), open_model(str(folder))
    layout = checked_layout(config, source.architecture, distributed.size())
    batches, trainer = sft.Conversations(config, source, layout, 0), Trainer(config, layout, source)
    held_out = asyncio.run(sft.held_out_loss(SimpleNamespace(config=config, trainer=trainer, source=batches)))["loss"]
    (mini,) = Update(trainer).prepare(sft.as_samples(asyncio.run(batches.next_batch(1)).groups), CrossEntropy())
    sums, _ = trainer.backward(mini.micro, mini.finish)
    loss, gradients = transformers_loss(folder) if distributed.rank() == 0 else (None, None)
    errors = comparison.Errors(np.zeros(0), comparison.gradient_errors(trainer, gradients))
    return loss, sums[0], held_out, errors.relative([errors.worst_tensor()])


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (1, ""),
        (2, ""),
        (2, "parallel.tp=2"),
        (2, "parallel.pp=2"),
        (2, "parallel.cp=2"),
        (4, "parallel.tp=2 parallel.pp=2"),
    ],
)
def test_loss_and_gradients_equal_transformers(on_ranks, model_folder, data, size, layout):
    settings = f"{layout} data.train={data} data.eval={data} sft.batch_size=5 train.max_tokens_per_microbatch=40"
    ignored = " rollout.temperature=0.5 algorithm.kl_coef=1 algorithm.entropy_coef=1 train.updates_per_step=2"
    expected, loss, held_out, gradient_error = on_ranks(size, sft_errors, model_folder("tied"), settings + ignored)
    assert loss == pytest.approx(expected, abs=1e-4)
    assert held_out == pytest.approx(expected, abs=1e-4)
    assert gradient_error < 1e-3


def test_sft_learns_resumes_and_starts_rl(tmp_path, data):
    config = tmp_path / "sft.yaml"
    values = {"model": {"path": "builtin:tiny", "dtype": "float32"}, "data": {"train": str(data), "eval": str(data)}}
    config.write_text(json.dumps(values | {"sft": {"batch_size": 3}, "optimizer": {"lr": 3e-3}}))
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    for folder, steps in ((whole, 12), (parts, 5), (parts, 12)):
        ranks.cli("sft", config, f"output_dir={folder}", f"train.steps={steps}").succeeded()
    for name, tensor in models.stored_tensors(whole / "hf").items():
        assert torch.equal(tensor, models.stored_tensors(parts / "hf")[name]), name
    first, last = ranks.read_lines(whole / "eval.jsonl")
    assert last["loss"] < 0.6 * first["loss"]

    rl = ("train", "configs/quickstart.yaml", "train.steps=1", "rollout.prompts_per_step=2", "optimizer.lr=0")
    ranks.cli(*rl, f"output_dir={whole}").refused("holds a run of `sft`", "model.path")
    ranks.cli(*rl, f"model.path={whole}/checkpoints/step_12", f"output_dir={tmp_path}/rl").succeeded()
    for name, tensor in models.stored_tensors(tmp_path / "rl" / "hf").items():
        assert torch.equal(tensor, models.stored_tensors(whole / "hf")[name]), name


def test_overlong_rows_are_refused_or_skipped_on_every_rank(tmp_path, data):
    command = ("sft", "configs/quickstart.yaml", f"data.train={data}", "data.eval=null", f"output_dir={tmp_path}/run")
    command += ("sft.max_tokens=50", "sft.batch_size=4", "train.steps=null")
    ranks.cli(*command, ranks=2).refused("chats.jsonl line 3", "sft.max_tokens (50)")
    ranks.cli(*command, "data.overlong_prompts=skip", ranks=2).succeeded()
    (line,) = ranks.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert line["tokens"] == 11 + 17 + 15 + 9


def read(folder, path, template="4B", thinking=False):
    stage = Stage(write_tokenizer(folder, template), thinking=thinking)
    config = stage.config.model_copy(update={"data": DataConfig(train=str(path))})
    return stage.tokenizer, SFTDataset(config, "train", stage.renderer, 100_000)[0][1]


def test_retool_rows_become_tool_calls(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"messages": RETOOL}]), tmp_path / "retool.parquet")
    tokenizer, trajectory = read(tmp_path, tmp_path / "retool.parquet")
    replies = tokenizer.decode(trajectory.token_ids[trajectory.loss_mask]).split("<|im_end|>")
    assert [call.arguments for call in parse_calls("".join(replies))] == [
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
        assert parse_calls(tokenizer.decode(trajectory.token_ids[trajectory.loss_mask]))[0].arguments == expected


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
