"""Each preference loss and the reward model against a plain implementation on transformers, and their commands."""

import asyncio
import functools
import math
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import models, out_of_memory, ranks, runs, trainers
from support.ranks import ROOT, cli, read_lines
from unit.loops.test_sft_dataset import chat

import megatron_rl
from megatron_rl.checkpoint.reader import open_model
from megatron_rl.cli.verification import comparison
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.loops import supervised
from megatron_rl.loops.objectives import make_objective
from megatron_rl.rewards.reward_model import RewardModelOptions, score_responses
from megatron_rl.run.batch_source import SourceContext
from megatron_rl.run.command_configs import for_command
from megatron_rl.run.starting import checked_layout
from megatron_rl.training.trainer import Trainer
from megatron_rl.training.update import Update
from megatron_rl.weight_sync.check import bare_name
from model_bridges.runtime import distributed

BETA, GAMMA, CENTER = 0.3, 0.2, 0.05
PAIRS = [
    (chat("12+30?"), "42", "41"),
    (chat("12+30?"), "42", "4242424242"),
    (chat("1234567890" * 5 + "?"), "7" * 20, "7" * 19 + "8"),
    (chat("7", "7", "8+1?"), "9", "10"),
    (chat("5+5?"), "10", "1"),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The pairs, and the manual's example of a loss."""
    folder = tmp_path_factory.mktemp("pairs")
    ranks.write_lines(folder / "pairs.jsonl", [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in PAIRS])
    (example,) = re.findall(r"```python\n(def hinge.*?)```", (ROOT / "docs/algorithms.md").read_text(), re.DOTALL)
    (folder / "losses.py").write_text(example)
    return folder


def reply_logprobs(model, tokenizer, prompt, reply):
    start = len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False))
    ids = torch.tensor(
        tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": reply}], return_dict=False)
    )
    logprobs = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[start - 1 :, 0]


@pytest.fixture(scope="module")
def classifier(model_folder, tmp_path_factory):
    """A reward model that transformers has made."""
    folder = shutil.copytree(model_folder("tied"), tmp_path_factory.mktemp("classifier") / "model")
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    model.score.weight.data.normal_(std=0.2)
    model.save_pretrained(folder)
    return folder


def as_text(tokenizer, prompt, reply):
    return tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": reply}], tokenize=False)


@functools.cache
def plain_reward_model(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    losses, margins = [], []
    for prompt, *replies in PAIRS:
        inputs = [tokenizer(as_text(tokenizer, prompt, reply), return_tensors="pt") for reply in replies]
        won, lost = (model(**each, use_cache=False).logits[0, 0] for each in inputs)
        losses.append(torch.log1p((lost - won).exp()) + CENTER * (won + lost).square())
        margins.append((won - lost).item())
    return metrics_and_gradients(model, losses, margins)


@functools.cache
def plain(folder, reference_folder, name):
    """The mean loss, margin and accuracy, and the gradients, with one forward pass for each reply."""
    load = functools.partial(transformers.AutoModelForImageTextToText.from_pretrained, dtype=torch.float32)
    model, reference = load(folder), load(reference_folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    losses, margins = [], []
    for prompt, *replies in PAIRS:
        won, lost = (reply_logprobs(model, tokenizer, prompt, reply) for reply in replies)
        won_before, lost_before = (reply_logprobs(reference, tokenizer, prompt, reply) for reply in replies)
        margin = BETA * ((won - won_before).sum() - (lost - lost_before).sum())
        if name == "simpo":
            margin = BETA * (won.mean() - lost.mean())
        formulas = {
            "dpo": torch.log1p((-margin).exp()),
            "ipo": ((won - won_before).mean() - (lost - lost_before).mean() - 0.5 / BETA).square(),
            "simpo": torch.log1p((GAMMA - margin).exp()),
            "hinge": (1 - margin).clamp(min=0),
        }
        losses.append(formulas[name])
        margins.append(margin.item())
    return metrics_and_gradients(model, losses, margins)


def metrics_and_gradients(model, losses, margins):
    loss = torch.stack(losses).mean()
    loss.backward()
    metrics = {"loss": loss.item(), "margin": np.mean(margins), "pair_accuracy": np.mean(np.array(margins) > 0)}
    return metrics, {bare_name(key): p.grad for key, p in model.named_parameters() if p.grad is not None}


def errors(folder, reference_folder, files, name, layout, has_room=True):
    distributed.join()
    command = "reward-model" if name == "reward-model" else "dpo"
    spec = f"{files / 'losses.py'}:hinge" if name == "hinge" else name
    settings = f"{layout} data.train={files / 'pairs.jsonl'} data.eval={files / 'pairs.jsonl'} preference.batch_size=5"
    settings += (
        f" preference.loss={spec} preference.beta={BETA} preference.gamma={GAMMA} preference.center_coef={CENTER}"
    )
    settings += " rollout.temperature=0.5 algorithm.entropy_coef=1 algorithm.aggregation=token-mean"
    config, source = for_command(trainers.make_config(folder, settings), command), open_model(str(folder))
    assert config.needs_reference == (name not in ("simpo", "reward-model"))
    layout = checked_layout(config, source.architecture, distributed.size())
    objective = make_objective(config, command)
    batches = supervised.Conversations(SourceContext(config=config, model=source, layout=layout), objective)
    reference = open_model(str(reference_folder)) if config.needs_reference else None
    trainer = Trainer(TrainerSettings.of(config), layout, source, reference)

    run = SimpleNamespace(config=config, trainer=trainer, source=batches)
    held_out = asyncio.run(supervised.held_out_scores(run, objective))
    update = Update(trainer)
    samples = objective.samples([group.trajectories for group in asyncio.run(batches.next_batch(1)).groups])
    (mini_batch,) = update.prepare(samples, objective.loss)
    # Without room, the rank with several pairs fails until it has cut its micro-batch.
    packed = mini_batch.micro_batches.batches[0]
    fails = not has_room and len(packed.samples) > 2
    with out_of_memory.failing(lambda tokens, _: fails and tokens >= len(packed.tokens)):
        update.forward_backward(mini_batch, is_last=True)
    assert has_room or trainer.limits.micro_batch_tokens < config.train.micro_batch_tokens
    update.reduce()
    expected = gradients = None
    if distributed.rank() == 0:
        expected, gradients = plain(folder, reference_folder, name) if command == "dpo" else plain_reward_model(folder)
        squares = sum(gradient.double().square().sum() for gradient in gradients.values())
        assert update.metrics()["grad_norm"] == pytest.approx(squares.sqrt().item(), rel=1e-3)
    found = comparison.Errors(np.zeros(0), comparison.gradient_errors(trainer, gradients))
    return expected, update.metrics(), held_out, found.relative([found.worst_tensor()])


SMALLER_THAN_A_PAIR = "train.max_tokens_per_microbatch=8"


@pytest.mark.parametrize("name", ["dpo", "ipo", "simpo", "hinge", "reward-model"])
@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (1, ""),
        (2, f"train.share_prefixes=false {SMALLER_THAN_A_PAIR}"),
        (2, f"parallel.cp=2 {SMALLER_THAN_A_PAIR}"),
        (2, f"parallel.tp=2 parallel.sequence=false {SMALLER_THAN_A_PAIR}"),
        (4, f"parallel.tp=2 parallel.pp=2 {SMALLER_THAN_A_PAIR}"),
    ],
)
def test_loss_metrics_and_gradients_equal_transformers(on_ranks, model_folder, classifier, files, size, layout, name):
    arguments = (
        classifier if name == "reward-model" else model_folder("tied"),
        model_folder("untied"),
        files,
        name,
        layout,
    )
    expected, metrics, held_out, gradient_error = on_ranks(size, errors, *arguments)
    assert 0 < expected["pair_accuracy"] < 1
    for found in (metrics, held_out):
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert gradient_error < 1e-3


@pytest.mark.parametrize("name", ["dpo", "reward-model"])
def test_an_update_that_is_repeated_in_smaller_micro_batches_equals_transformers(
    on_ranks, model_folder, classifier, files, name
):
    folder = classifier if name == "reward-model" else model_folder("tied")
    repeated = functools.partial(errors, has_room=False)
    arguments = folder, model_folder("untied"), files, name, "train.recompute=false"
    expected, metrics, _, gradient_error = on_ranks(2, repeated, *arguments)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert gradient_error < 1e-3


ROWS = [{"prompt": str(n), "chosen": "7", "rejected": str(n % 7)} for n in range(100, 140)]


@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize("name", ["dpo", "reward-model"])
def test_the_command_learns_resumes_and_reports(tmp_path, name, lora):
    data = ranks.write_lines(tmp_path / "pairs.jsonl", ROWS)
    config = runs.QUICKSTART, f"data.train={data}", "data.eval=null", "data.holdout=8", "preference.batch_size=8"
    command = name, *config, f"model.lora_rank={lora}", "checkpoint.keep_best=pair_accuracy"
    cli(*command, f"output_dir={tmp_path / 'whole'}", "train.steps=10").succeeded()
    run = tmp_path / "run"
    cli(*command, f"output_dir={run}", "train.steps=3").succeeded()
    cli(*command, f"output_dir={run}", "train.steps=10").succeeded()
    torch.testing.assert_close(*(models.stored_tensors(tmp_path / name / "hf") for name in ("run", "whole")))

    first, *_, last = read_lines(run / "eval.jsonl")
    if name == "dpo":
        assert (first["loss"], first["margin"], first["pair_accuracy"]) == pytest.approx((math.log(2), 0, 0.5))
    assert first["pair_accuracy"] < last["pair_accuracy"] == 1
    assert last["loss"] < first["loss"]
    elsewhere = f"output_dir={tmp_path / 'x'}"
    if not lora:
        cli("report", run).succeeded()
        assert "pair_accuracy" in (run / "report.html").read_text()
        assert ", rejected" in cli("inspect", *config, f"--{name}").succeeded().output
    if name == "dpo" and not lora:
        cli("sft", *config, elsewhere).refused("`dpo`")
        cli(*command, elsewhere, "preference.loss=dop").refused("dop", "simpo")
    if name == "reward-model" and lora:
        cli("export", run, tmp_path / "adapter", "--adapter").refused("--adapter")
        cli(*command, elsewhere, f"model.adapter={run}").refused("model.adapter", "model.path")
        cli("dpo", *config, elsewhere, f"model.path={run}").refused("classifier")


@pytest.mark.parametrize(
    ("model", "pad_token", "after_a_turn", "lora"),
    [("untied_mtp", "<|end|>", "", 0), ("qwen3", "<|end|>", "+", 4), ("text", None, "", 0)],
)
def test_the_export_scores_as_training_did(on_ranks, model_folder, tmp_path, model, pad_token, after_a_turn, lora):
    """A classifier skips a last token that is the padding token, and reads what a template puts after a turn."""
    source = shutil.copytree(model_folder(model), tmp_path / "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, pad_token=pad_token)
    tokenizer.chat_template = tokenizer.chat_template.replace("<|end|>", f"<|end|>{after_a_turn}")
    tokenizer.save_pretrained(source)
    data = str(
        ranks.write_lines(tmp_path / "pairs.jsonl", [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in PAIRS])
    )
    config = {
        "model": {"path": str(source), "dtype": "float32", "lora_rank": lora},
        "data": {"train": data, "eval": data},
        "optimizer": {"lr": 3e-3},
        "preference": {"batch_size": 5},
        "parallel": {"pp": 2},
        "train": {"steps": 3},
    }
    result = on_ranks(2, megatron_rl.train_reward_model, config | {"output_dir": tmp_path / "run"})
    last = result.evaluations[-1]
    assert last["margin"] > 0.05

    export = result.model
    options = RewardModelOptions(path=str(export))
    scores = np.array([score_responses(prompt, replies, options) for prompt, *replies in PAIRS])
    assert scores.mean(0) == pytest.approx([last["chosen_score"], last["rejected_score"]], abs=1e-4)
    assert np.log1p(np.exp(scores[:, 1] - scores[:, 0])).mean() == pytest.approx(last["loss"], abs=1e-4)

    loaded, info = transformers.AutoModelForSequenceClassification.from_pretrained(export, output_loading_info=True)
    assert not any(info.values())
    if pad_token:
        texts = [as_text(tokenizer, prompt, chosen) for prompt, chosen, _ in PAIRS]
        padded = tokenizer(texts, padding=True, return_tensors="pt")
        assert loaded(**padded).logits[:, 0].tolist() == pytest.approx(scores[:, 0], abs=1e-4)


def test_a_model_that_cannot_be_a_reward_model_is_refused(model_folder, files, tmp_path):
    command = "reward-model", runs.QUICKSTART, f"data.train={files / 'pairs.jsonl'}", "data.eval=null"
    command += (f"output_dir={tmp_path / 'run'}",)
    cli(*command, f"model.path={model_folder('moe')}").refused("qwen3_5_moe", "model.path")
    two_labels = shutil.copytree(model_folder("qwen3"), tmp_path / "two")
    transformers.AutoModelForSequenceClassification.from_pretrained(two_labels, num_labels=2).save_pretrained(
        two_labels
    )
    cli(*command, f"model.path={two_labels}").refused("2 labels", "model.path")


@pytest.mark.parametrize("name", ["dpo", "reward-model"])
def test_pairs_with_images_train(tmp_path, name):
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{colour}.png")
    rows = [
        {"prompt": "1", "images": ["red.png"], "chosen": "1", "rejected": "2"},
        {"prompt": "1", "images": ["blue.png"], "chosen": "2", "rejected": "1"},
    ]
    settings = f"data.train={ranks.write_lines(tmp_path / 'pairs.jsonl', rows)}", "data.eval=null", "train.steps=12"
    settings += "model.path=builtin:tiny_vision", "preference.batch_size=2", f"output_dir={tmp_path / 'run'}"
    cli(name, runs.QUICKSTART, *settings).succeeded()
    # The pairs contradict each other, so only the images can make both right.
    assert runs.metrics(tmp_path / "run")[-1]["pair_accuracy"] == 1
