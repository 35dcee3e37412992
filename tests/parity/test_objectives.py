"""A user's loss, the newer built-in ones and distillation, gradient by gradient against plain code on transformers."""

import contextlib
import dataclasses
import itertools
import os
import re
import signal
from unittest import mock

import numpy as np
import pytest
import torch
from benchmarks.updating import train_on
from support import formulas, models, objectives, out_of_memory, runs, servers
from support.ranks import TIMEOUT, cli, start
from support.slurm import wait_for

from megatron_rl import training
from megatron_rl.algorithms.loss import PolicyLoss
from megatron_rl.checkpoint.reader import open_model
from megatron_rl.cli.verification import comparison
from megatron_rl.cli.verification.reference import bare_name
from megatron_rl.config import AlgorithmConfig, Config
from megatron_rl.config.loading import validate
from megatron_rl.config.trainer import TrainerSettings
from megatron_rl.engines.rpc.client import EngineClient
from megatron_rl.run.frozen_models import FrozenModels
from megatron_rl.run.starting import checked_layout
from megatron_rl.training.trainer import Trainer
from megatron_rl.training.update import Update
from model_bridges import kernels
from model_bridges.runtime import distributed

SMALL = "train.max_tokens_per_microbatch=90"
TAUGHT = ("distill", "top-k", "a user's, with frozen models")
SELF = "teacher.path=self teacher.prompt=never:called reference.path=null"


@pytest.fixture(scope="module")
def folders(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("objectives")
    folders = objectives.write_models(folder, model_folder)
    torch.save(objectives.expected(folders, lambda case: AlgorithmConfig(**case.algorithm).aggregation), folder / "pt")
    return folders | {"expected": folder / "pt", "run": folder / "run"}


def values_of(folders):
    return {
        "model": {"path": str(folders["policy"]), "dtype": "float32"},
        "data": {"mix": {"a": {"train": "t"}, "b": {"train": "t", "teacher": str(folders["teacher_b"])}}},
        "teacher": {"path": str(folders["teacher"])},
        "reference": {"path": str(folders["reference"])},
        "algorithm": {"norm_length": 50},
        "rollout": {"temperature": objectives.TEMPERATURE, "max_logprob_gap": None},
        "output_dir": str(folders["run"]),
    }


def make_trainer(folders, settings):
    distributed.join()
    config, source = validate(Config, values_of(folders), settings.split(), "test"), open_model(str(folders["policy"]))
    frozen = FrozenModels(config, source)
    layout = checked_layout(config, source.architecture, distributed.size(), frozen.architectures)
    trainer = Trainer(TrainerSettings.of(config), layout, source, frozen.reference)
    trainer.teachers = frozen.load_teachers(trainer)
    return trainer


@mock.patch.object(kernels, "MAX_ROWS", 40)  # So that a sequence spans several chunks of the head.
def errors(folders, settings, names):
    """For each case: the worst tensor, its gradient's error, the metrics, and the expected loss and KL."""
    trainer, (engine, expected), found = make_trainer(folders, settings), torch.load(folders["expected"]), {}
    prepared = {}
    if any(objectives.ALL_CASES[name].self_teacher for name in names):
        trainer.optimizer.load_weights(open_model(str(folders["moved"])).tensors.read)
    for name in sorted(names, key=lambda name: objectives.ALL_CASES[name].has_moved):
        case, update = objectives.ALL_CASES[name], Update(trainer, step=3)
        trainer.config = dataclasses.replace(trainer.config, algorithm=AlgorithmConfig(**case.algorithm))
        samples, loss = objectives.samples(case, engine), PolicyLoss(trainer.config.algorithm)
        prepared[name] = update, update.prepare(samples, loss, epochs=1 + case.has_moved)[0]
    for name, (update, mini) in prepared.items():
        if objectives.ALL_CASES[name].has_moved:
            trainer.optimizer.load_weights(open_model(str(folders["moved"])).tensors.read)
        update.forward_backward(mini, is_last=True)
        update.reduce()
        gradients = {bare_name(key): x for key, x in expected[name][0].items()} if distributed.rank() == 0 else None
        own = comparison.Errors(np.zeros(0), comparison.gradient_errors(trainer, gradients))
        found[name] = own.worst_tensor(), own.relative([own.worst_tensor()]), update.metrics(), *expected[name][1:]
    return found


def errors_when_self_taught(folders, settings):
    """Set `b` keeps its other teacher."""
    settings = f"{settings} {SELF} teacher.offload=false"
    current = errors(folders, settings, ["self, current"])
    return current | errors(folders, f"{settings} teacher.frozen=true", ["self, frozen"])


def errors_without_room(folders, names):
    """As `errors`, but the last rank's backward passes fail for micro-batches longer than any sample."""
    longest = max(sample.trajectory.tokens for sample in models.awkward_samples())
    is_last_rank = distributed.rank() == distributed.size() - 1
    with out_of_memory.failing(
        lambda tokens, has_gradients: is_last_rank and has_gradients and tokens > longest
    ) as failures:
        found = errors(folders, "train.recompute=false train.share_prefixes=false", names)
    assert distributed.any_rank(failures)
    return found


def check(found, tolerance=2e-4):
    print({name: f"{error:.1e}" for name, (_, error, *_) in found.items()})
    for name, (worst, error, metrics, loss, teacher_kl) in found.items():
        assert error < tolerance, (name, worst)
        # The formula of `distill` has the loss's gradient, and another value.
        value = teacher_kl if name == "distill" else loss
        if objectives.ALL_CASES[name].has_exact_value:
            assert metrics["loss"] == pytest.approx(value, rel=tolerance, abs=1e-6), name
        if name in (*TAUGHT, *objectives.SELF_TAUGHT):
            assert metrics["teacher_kl"] == pytest.approx(teacher_kl, rel=tolerance), name


LAYOUTS = [
    "parallel.tp=2",
    f"parallel.pp=2 parallel.stage_layers=[3,1] {SMALL} teacher.offload=true train.offload_reference=true",
    f"parallel.cp=2 {SMALL}",
    "parallel.ep=2",  # Data parallelism for the dense models.
]


def test_each_objective_has_the_plain_gradient(folders, on_ranks):
    check(on_ranks(1, errors, folders, "", list(objectives.CASES)))
    check(on_ranks(1, errors_when_self_taught, folders, ""))


def teachers_error_with_lora(folders, frozen):
    """How far the teacher is from the base model under the hints, once the adapters have moved."""
    trainer = make_trainer(folders, f"{SELF} teacher.frozen={frozen} data.mix.b.teacher=null model.lora_rank=4")
    assert trainer._reference is None
    for parameter in trainer.model.copy_adapters():
        parameter.data.normal_(std=0.1)
    samples = objectives.samples(objectives.SELF_TAUGHT["self, frozen"], torch.load(folders["expected"])[0])
    (batch,) = trainer.prepare([dataclasses.replace(each, group=index) for index, each in enumerate(samples)]).batches
    expected = [logp for _, logp in objectives.distributions(formulas.load(folders["policy"]), hinted=True)]
    (scores,) = trainer.teacher_scores([batch])
    return (scores.logprobs - torch.cat([expected[sample.group] for sample in batch.samples])).abs().max().item()


def test_with_lora_the_starting_weights_teach_without_a_second_model(folders, on_ranks):
    assert on_ranks(1, teachers_error_with_lora, folders, True) < 1e-4
    assert on_ranks(1, teachers_error_with_lora, folders, False) > 0.1


def teachers_share_prefixes(folders, settings):
    """Whether a teacher that gets micro-batches of its own has shared any prefix in them."""
    trainer = make_trainer(folders, settings)
    samples = objectives.samples(objectives.SELF_TAUGHT["self, current"], torch.load(folders["expected"])[0])
    with mock.patch.object(training.passes, "run", wraps=training.passes.run) as run:
        trainer.teacher_scores(trainer.prepare(samples).batches)
    batches = [batch for call in run.call_args_list for batch in call.args[1]]
    return any(segment.parent is not None for batch in batches for segment in batch.segments)


@pytest.mark.parametrize("teachers", ["", f"{SELF} data.mix.b.teacher=null"], ids=["two teachers", "a prompt"])
def test_teachers_share_prefixes_only_if_the_policy_does(folders, on_ranks, teachers):
    assert on_ranks(1, teachers_share_prefixes, folders, teachers)
    assert not on_ranks(1, teachers_share_prefixes, folders, f"{teachers} train.share_prefixes=false")


def test_each_objective_keeps_its_gradient_when_its_micro_batches_are_cut(folders, on_ranks):
    check(on_ranks(1, errors_without_room, folders, list(objectives.CASES)))


@pytest.mark.parametrize("settings", LAYOUTS)
def test_what_spans_ranks_has_the_plain_gradient(folders, on_ranks, settings):
    names = [
        "a user's, wrapped",
        "gmpo",
        "entropy mask",
        "distill",
        "sampling masks",
        "score centering, with everything",
    ]
    check(on_ranks(2, errors, folders, settings, names))
    check(on_ranks(2, errors_when_self_taught, folders, settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        *((2, layout) for layout in LAYOUTS),
        (2, f"parallel.pp=2 parallel.interleave=2 {SMALL}"),
        (8, "parallel.tp=2 parallel.pp=2 parallel.cp=2 parallel.ep=2"),
    ],
)
def test_each_objective_has_the_plain_gradient_under_a_layout(folders, on_ranks, ranks, settings):
    check(on_ranks(ranks, errors, folders, settings, list(objectives.CASES)))
    check(on_ranks(ranks, errors_when_self_taught, folders, settings))


@contextlib.contextmanager
def serving_the_teacher(folders, *settings):
    config, log = folders["run"].with_name("serve.yaml"), folders["run"].with_name("serve.log")
    config.write_text(str(values_of(folders) | {"data": {"train": "builtin:last_digit"}}).replace("None", "null"))
    log.write_text("")
    (process,) = start(
        ("serve", config, "--teacher", "teacher.engine=remote", *settings), log, prepare=servers.with_vllm
    )
    try:
        wait_for(lambda: "is ready" in log.read_text() or not process.is_alive(), TIMEOUT, "the teacher")
        assert process.is_alive(), log.read_text()
        yield log
    finally:
        process.terminate()
        process.join(30)


def test_a_served_teacher_gives_the_same_gradient(folders, on_ranks):
    with serving_the_teacher(folders):
        check(on_ranks(2, errors, folders, "teacher.engine=remote parallel.tp=2", TAUGHT))
        check(on_ranks(2, errors, folders, "teacher.engine=remote parallel.pp=2", ["top-k"]))
        with pytest.raises(AssertionError, match=r"UserError: .* was started with temperature=0\.8"):
            on_ranks(2, errors, folders, "teacher.engine=remote rollout.temperature=1", TAUGHT)


def served_top_k(folders):
    trainer = make_trainer(folders, "teacher.engine=remote")
    (batch,) = trainer.prepare(models.awkward_samples()).batches
    ((_, ids, logprobs),) = trainer.teacher_scores([batch], objectives.TOP_K)
    return [sample.trajectory for sample in batch.samples], ids.numpy(), logprobs.numpy()


@pytest.mark.slow
@torch.no_grad()
def test_a_teacher_on_vllm_differs_only_by_its_bf16(folders, on_ranks):
    """Rounding swaps nearly equal tokens at the end of the top k, so those are held to transformers' own bf16."""
    with serving_the_teacher(folders, "rollout.engine=vllm", "data.max_prompt_tokens=200", "rollout.max_new_tokens=8"):
        check(on_ranks(1, errors, folders, "teacher.engine=remote", set(TAUGHT) - {"top-k"}), tolerance=0.1)
        trajectories, ids, logprobs = on_ranks(1, served_top_k, folders)

    def distributions(model):
        rows = (model(torch.tensor(t.token_ids)[None].long()).logits[0, :-1][t.loss_mask[1:]] for t in trajectories)
        return (torch.cat(list(rows)).float() / objectives.TEMPERATURE).log_softmax(-1)

    exact, rounded = (distributions(formulas.load(folders["teacher"]).to(t)) for t in (torch.float32, torch.bfloat16))
    noise, at_ids = (rounded - exact).abs().max().item(), exact.gather(1, torch.tensor(ids)).numpy()
    assert np.abs(logprobs - at_ids)[ids < models.VOCAB].max() < noise
    assert np.abs(at_ids - exact.topk(objectives.TOP_K).values.numpy()).max() < noise


@pytest.mark.slow
def test_a_run_outlives_its_teachers_server(folders, tmp_path):
    path = runs.replay_config(tmp_path, folders["policy"])
    settings = "algorithm.preset=distill", f"teacher.path={folders['teacher']}", "rollout.temperature=0.8"
    cli("train", path, *settings).succeeded()
    with serving_the_teacher(folders) as log:
        engine = int(re.findall(r"as process (\d+)", log.read_text())[0])
        served = "teacher.engine=remote", f"output_dir={folders['run']}"
        cli("train", path, *settings, *served, env={"VICTIM": str(engine)}, prepare=lose_the_server).succeeded()
        assert log.read_text().count("is ready") == 2
    own, expected = ([row["grad_norm"] for row in runs.metrics(run)] for run in (folders["run"], tmp_path / "run"))
    assert own == pytest.approx(expected, rel=2e-4)


def lose_the_server():
    """As the first step's requests are sent."""
    generate, requests = EngineClient.generate, itertools.count()

    def generating(client, request):
        if next(requests) == 3:
            os.kill(int(os.environ["VICTIM"]), signal.SIGKILL)
        return generate(client, request)

    EngineClient.generate = generating


def passes(folders, algorithms):
    """For each: the policy's passes without gradients, and the tokens that it computed."""
    trainer, engine, counted = make_trainer(folders, "train.updates_per_step=2"), torch.load(folders["expected"])[0], []
    trainer.model.stages[0].register_forward_pre_hook(lambda *_: counted.append(torch.is_grad_enabled()))
    trainer.teachers = trainer._reference = None  # Asking either would be an error.
    results = []
    for algorithm in algorithms:
        counted.clear()
        trainer.config = dataclasses.replace(trainer.config, algorithm=AlgorithmConfig(**algorithm))
        samples = objectives.samples(objectives.CASES["sapo"], engine)
        samples[-1] = dataclasses.replace(samples[-1], advantage=0.0)
        metrics = train_on(trainer, samples, lr=0.0)
        results.append((counted.count(False), metrics["tokens_computed"]))
    return results


def plain_policy_gradient(logprobs, advantages):
    return -advantages * logprobs


def test_only_what_a_loss_asks_for_is_computed_and_a_users_skips_nothing(folders, on_ranks):
    algorithms = [{"preset": "dppo"}, {"preset": "dppo", "old_policy": "rollout"}]
    algorithms.append({"loss": f"{__name__}:plain_policy_gradient"})
    (with_old, tokens), (with_engines, _), (of_users, users_tokens) = on_ranks(1, passes, folders, algorithms)
    assert (with_old, with_engines, of_users, users_tokens) == (1, 0, 0, tokens + 2)
