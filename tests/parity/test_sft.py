import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import models, out_of_memory, ranks, trainers
from unit.loops.test_sft_dataset import chat

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.cli.verification import comparison
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.config.without_rl import without_rl
from megatron_rl.loops import supervised
from megatron_rl.loops.objectives import make_objective
from megatron_rl.run.batch_source import SourceContext
from megatron_rl.run.starting import checked_layout
from megatron_rl.training.heads.lm import LMLoss
from megatron_rl.training.trainer import Trainer
from megatron_rl.training.update import Update
from megatron_rl.weight_sync.check import bare_name
from model_bridges.runtime import distributed

WITH_TOOL = ("user", "assistant", "tool", "assistant")
CONVERSATIONS = [
    chat("12+30?", "42"),
    chat("12+30?", "41", "?", "42"),
    chat("1234567890" * 7, "12+34?", "46", "46" * 20, roles=WITH_TOOL),
    chat("7", "7", "8", "8", "9", "9"),
    chat("5+5?", "10"),
]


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


def sft_errors(folder, settings, reference=transformers_loss):
    distributed.join()
    config, source = without_rl(trainers.make_config(folder, settings)), open_model(str(folder))
    layout = checked_layout(config, source.architecture, distributed.size())
    objective = make_objective(config, "sft")
    batches = supervised.Conversations(SourceContext(config=config, model=source, layout=layout), objective)
    trainer = Trainer(TrainerSettings.of(config), layout, source)
    run = SimpleNamespace(config=config, trainer=trainer, source=batches)
    held_out = asyncio.run(supervised.held_out_scores(run, objective))["loss"]
    samples = objective.samples([group.trajectories for group in asyncio.run(batches.next_batch(1)).groups])
    (mini,) = Update(trainer).prepare(samples, objective.loss)
    sums, _ = trainer.backward(mini.micro_batches, LMLoss(mini))
    loss, gradients = reference(folder) if distributed.rank() == 0 else (None, None)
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


def held_out_loss_without_room(folder, settings):
    """Return the held-out loss with room only for the longest conversation, and the failures."""
    distributed.join()
    config, source = without_rl(trainers.make_config(folder, settings)), open_model(str(folder))
    layout = checked_layout(config, source.architecture, distributed.size())
    objective = make_objective(config, "sft")
    batches = supervised.Conversations(SourceContext(config=config, model=source, layout=layout), objective)
    run = SimpleNamespace(config=config, trainer=Trainer(TrainerSettings.of(config), layout, source), source=batches)
    longest = batches.sets["eval"][""].longest
    with out_of_memory.failing(lambda tokens, _: tokens > longest) as failures:
        scores = asyncio.run(supervised.held_out_scores(run, objective))
    return scores["loss"], transformers_loss(folder)[0], len(failures)


def test_an_evaluation_that_runs_out_of_memory_is_repeated(on_ranks, model_folder, data):
    settings = f"data.train={data} data.eval={data}"
    loss, expected, failures = on_ranks(1, held_out_loss_without_room, model_folder("tied"), settings)
    assert failures > 0
    assert loss == pytest.approx(expected, abs=1e-4)


FORGETFUL = (
    "{% for m in messages %}<|{{ m.role }}|>{{ '00' if m.role == 'assistant' and loop.last }}{{ m.content }}"
    "{{ '<|end|>' if m.role == 'assistant' }}{% endfor %}{{ '<|assistant|>00' if add_generation_prompt }}"
)
"""Like Qwen's template without thinking, it opens a reply with a block that it removes from earlier replies."""
LONG_CHAT = chat(*(text for number in range(9) for text in (f"{number}" * 10 + "?", f"{number}+1")))


def served_loss(folder):
    """With one forward pass for each reply, after the prompt that a server would render for it."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"chat_template": FORGETFUL, "return_dict": False}
    total = count = 0
    for end in range(1, len(LONG_CHAT), 2):
        start = len(tokenizer.apply_chat_template(LONG_CHAT[:end], add_generation_prompt=True, **options))
        ids = torch.tensor(tokenizer.apply_chat_template(LONG_CHAT[: end + 1], **options))
        total += torch.nn.functional.cross_entropy(
            model(ids[None]).logits[0, start - 1 : -1], ids[start:], reduction="sum"
        )
        count += len(ids) - start
    loss = total / count
    loss.backward()
    return loss.item(), {bare_name(name): p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_replies_in_their_served_contexts_equal_transformers(on_ranks, model_folder, tmp_path, size):
    data = ranks.write_lines(tmp_path / "chat.jsonl", [{"messages": LONG_CHAT}])
    (tmp_path / "own.jinja").write_text(FORGETFUL)
    settings = f"data.train={data} data.eval={data} sft.batch_size=1 data.chat_template={tmp_path}/own.jinja"
    expected, loss, held_out, gradient_error = on_ranks(size, sft_errors, model_folder("tied"), settings, served_loss)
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


def test_a_mix_is_drawn_by_weight_evaluated_by_set_and_resumed(tmp_path):
    def rows(name, numbers, column, reply):
        return str(ranks.write_lines(tmp_path / name, [{"prompt": str(n), column: reply} for n in numbers]))

    # A row of `short` has 7 tokens, and one of `long` has 9 and 2 more for its system prompt.
    mix = {
        "short": {"train": rows("short.jsonl", range(100, 110), "answer", "1"), "weight": 3},
        "long": {
            "train": rows("long.jsonl", range(200, 206), "own", "222"),
            "eval": rows("test.jsonl", [100, 200, 300], "own", "222"),
            "answer_key": "own",
            "system_prompt": "+",
            "teacher": {"path": "./for-rl-only"},
        },
    }
    values = {"model": {"path": "builtin:tiny", "dtype": "float32"}, "data": {"mix": mix, "holdout": 2}}
    config = tmp_path / "mix.yaml"
    config.write_text(
        json.dumps(values | {"teacher": {"path": "./for-rl-only"}, "sft": {"batch_size": 4}, "output_dir": "x"})
    )
    output = ranks.cli("sft", config, f"output_dir={tmp_path / 'whole'}", "train.steps=5").succeeded().output
    assert "1 rows of " + mix["long"]["train"] in output
    for steps in (2, 5):
        ranks.cli("sft", config, f"output_dir={tmp_path / 'run'}", f"train.steps={steps}").succeeded()
    torch.testing.assert_close(*(models.stored_tensors(tmp_path / name / "hf") for name in ("run", "whole")))

    assert [line["tokens"] for line in ranks.read_lines(tmp_path / "run/metrics.jsonl")] == [3 * 7 + 11] * 5
    last = ranks.read_lines(tmp_path / "run/eval.jsonl")[-1]
    assert (last["short/conversations"], last["long/conversations"], last["conversations"]) == (2, 3, 5)
    assert last["loss"] == pytest.approx((2 * 2 * last["short/loss"] + 3 * 4 * last["long/loss"]) / 16)
    shown = ranks.cli("inspect", config, "--sft").succeeded().output
    assert all(name in shown for name in ("short.jsonl", "long.jsonl", "test.jsonl"))
