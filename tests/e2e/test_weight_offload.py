"""With `train.offload_weights`, the trainer frees its weights while the engines sample, and trains the same bits."""

import asyncio
import gc
import itertools

import numpy as np
import pytest
import rehearse_sync
import torch
from support import models, runs, trainers
from support.ranks import ROOT, cli, read_lines
from support.servers import with_vllm
from torch.multiprocessing.reductions import StorageWeakRef

import megatron_rl
from megatron_rl.checkpoint.reader import Checkpoint
from megatron_rl.training import offloaded_weights
from megatron_rl.training.optim.groups import POLICY
from megatron_rl.training.optim.optimizer import STATES
from megatron_rl.training.trainer import _sum_of_logprobs
from megatron_rl.weight_sync import exchange
from model_bridges.hf.model_config import HFModelConfig
from model_bridges.runtime import distributed

SLOW = pytest.mark.slow
ONE_COPY = "train.offload_weights=true"
TWO_COPIES = "train.offload_weights=false"
LORA = "model.lora_rank=4"
LEARNING = "model.dtype=bfloat16", "rewards=support.rewards:checksum", "optimizer.lr=1e-3", "rollout.sleep=true"


def synced_bytes(weights, destinations=None):
    """Return what a sync would give this rank's engine, and the checksums that it would compare."""
    ranks = range(distributed.size())
    received = []
    checksums = dict.fromkeys(weights.shapes, 0)
    for work in exchange.plan_rounds(weights, weights.shapes, destinations or [(None, ranks)]):
        received.append(torch.zeros(work.size, dtype=torch.uint8))
        for of_rank in distributed.gather(exchange.fill(received[-1], weights, work)):
            for name, checksum in of_rank:
                checksums[name] = (checksums[name] + checksum) % 2**32
    return torch.cat(received), checksums


def take_turns(folder, settings):
    """Train one trainer of each kind. The second offloads its weights for each sync."""
    two, one = (trainers.make_trainer(folder, f"{settings} {key}") for key in (TWO_COPIES, ONE_COPY))
    syncs = []
    spec = HFModelConfig.read(folder)
    two_workers = [(rehearse_sync.held(spec, worker, 2, False), [worker]) for worker in range(2)]
    for destinations in (None, two_workers):
        for trainer in (two, one):
            _, norm = trainer.backward(trainer.prepare(models.awkward_samples()), _sum_of_logprobs)
            assert trainer.step(1e-2, {POLICY: norm})
        one.weights.offload()
        assert sum(shard.parameter.untyped_storage().nbytes() for shard in one.model.shards if is_large(shard)) == 0
        expected, expected_checksums = synced_bytes(two.weights, destinations)
        received, checksums = synced_bytes(one.weights, destinations)
        assert torch.equal(received, expected)
        assert checksums == expected_checksums
        syncs.append(checksums)
        one.weights.reload()
        for ours, theirs in zip(one.model.shards, two.model.shards, strict=True):
            assert torch.equal(ours.parameter, theirs.parameter), ours.name
    assert syncs[0] != syncs[1]


def is_large(shard):
    """A few vectors are float32 in a bf16 model. They may be their own master weights, which stay."""
    return shard.parameter.dtype == torch.bfloat16


def take_turns_in_small_chunks(folder, settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offloaded_weights, "CHUNK", 1000)
        take_turns(folder, settings)


@pytest.mark.parametrize("lora", ["", LORA], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("untied", "parallel.tp=2"),
        ("tied_mtp", "parallel.pp=2 train.mtp_weight=0.1"),
        ("moe", "parallel.ep=2 optimizer.offload=true"),
        pytest.param("tied", "optimizer.overlap=true", marks=SLOW),
        pytest.param("text", "parallel.cp=2", marks=SLOW),
        pytest.param("untied", "parallel.pp=2 parallel.interleave=2", marks=SLOW),
    ],
)
def test_a_sync_from_the_host_and_the_next_update_have_the_same_bits(on_ranks, model_folder, model, settings, lora):
    on_ranks(2, take_turns_in_small_chunks, model_folder(model), f"model.dtype=bfloat16 {settings} {lora}")


def misuse(folder):
    trainer = trainers.make_trainer(folder, f"model.dtype=bfloat16 {LORA} {ONE_COPY}")
    with pytest.raises(RuntimeError, match="offload"):
        synced_bytes(trainer.weights)
    trainer.weights.offload()
    with pytest.raises(RuntimeError, match="host memory"):
        trainer.sample_logprobs(models.awkward_samples())


def test_reading_weights_where_they_are_not_is_an_error(on_ranks, model_folder):
    on_ranks(2, misuse, model_folder("untied"))


def loaded_weights_are_freed(folder, settings):
    """No layer, optimizer or sync may keep a view of the memory into which the weights were loaded."""
    storages = []
    initialise = offloaded_weights.OffloadedWeights.__init__

    def noting(weights, model, optimizer):
        frozen = [shard.parameter for shard in model.shards if not shard.parameter.requires_grad]
        storages.extend(StorageWeakRef(parameter.untyped_storage()) for parameter in frozen)
        initialise(weights, model, optimizer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offloaded_weights.OffloadedWeights, "__init__", noting)
        trainer = trainers.make_trainer(folder, settings)
    trainer.weights.offload()
    gc.collect()
    return {storage.expired() for storage in storages}


def test_nothing_keeps_the_frozen_weights_alive(on_ranks, model_folder):
    assert on_ranks(2, loaded_weights_are_freed, model_folder("moe"), f"{LORA} {ONE_COPY}") == {True}


def assert_same_training(first, second, steps):
    """The engines' log-probs, and the last checkpoint's weights and moments, are the same in every bit."""
    for step in range(1, steps + 1):
        rollouts = [read_lines(run / "rollouts" / f"step_{step}.jsonl") for run in (first, second)]
        assert [row["logprobs"] for row in rollouts[0]] == [row["logprobs"] for row in rollouts[1]]
    assert all(step["grad_norm"] > 0 for step in runs.metrics(first))
    ours, theirs = (Checkpoint(run / "checkpoints" / f"step_{steps}") for run in (first, second))
    assert ours.manifest.trained_names
    for name in ours.manifest.trained_names:
        for chunk, state in itertools.product(ours.manifest.chunks[f"weights/{name}"], STATES):
            region = tuple(range(start, start + size) for start, size in zip(chunk.corner, chunk.shape, strict=True))
            assert torch.equal(ours.read(name, region, state), theirs.read(name, region, state)), name
    exported, expected = (models.stored_tensors(run / "hf") for run in (first, second))
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)


VLLM = "rollout.engine=vllm rollout.vllm.max_num_seqs=1"
"""One sequence at a time, since vLLM's results depend on how it batches requests."""


@pytest.mark.parametrize(
    ("ranks", "model", "settings"),
    [
        (1, "untied", f"{LORA} algorithm.kl_coef=0.1 data.eval=builtin:last_digit eval.max_prompts=2 eval.every=1"),
        *(
            pytest.param(ranks, model, f"{settings} {lora}", marks=SLOW)
            for lora in ("", LORA)
            for ranks, model, settings in [
                (1, "tied", "algorithm.kl_coef=0.1 model.dtype=float32"),
                (2, "untied", "parallel.tp=2 algorithm.kl_coef=0.1 train.offload_reference=true"),
                (2, "tied", "parallel.pp=2 optimizer.offload=true"),
                (2, "moe_text", "parallel.ep=2"),
                (1, "untied_mtp", f"{VLLM} rollout.speculative_tokens=2 train.mtp_weight=0.1"),
            ]
        ),
    ],
)
def test_a_run_trains_the_same_bits_across_a_resume(tmp_path, model_folder, ranks, model, settings):
    common = f"model.path={model_folder(model)}", *LEARNING, *settings.split()
    options = {"ranks": ranks, "prepare": with_vllm if "vllm" in settings else None}
    for name, key in (("two", TWO_COPIES), ("one", ONE_COPY)):
        for steps in (2, 3):
            runs.quickstart(tmp_path / name, *common, key, f"train.steps={steps}", **options).succeeded()
    assert_same_training(tmp_path / "one", tmp_path / "two", steps=3)


@SLOW
@pytest.mark.parametrize("settings", ["model.train_vision=true", f"model.train_vision=false {LORA}"])
def test_a_run_with_images_trains_the_same_bits(tmp_path, settings):
    common = *LEARNING, *settings.split(), "train.steps=2", "rollout.prompts_per_step=3", "eval.max_prompts=2"
    for name, key in (("two", TWO_COPIES), ("one", ONE_COPY)):
        cli(
            "train", ROOT / "configs" / "quickstart_vision.yaml", f"output_dir={tmp_path / name}", *common, key
        ).succeeded()
    assert_same_training(tmp_path / "one", tmp_path / "two", steps=2)


@SLOW
def test_a_run_with_a_critic_trains_the_same_bits(tmp_path):
    """The policy is not updated in the first step, which is the critic's warm-up."""
    common = *LEARNING, "algorithm.preset=ppo", "critic.warmup_steps=1", "train.steps=3"
    for name, key in (("two", TWO_COPIES), ("one", ONE_COPY)):
        runs.quickstart(tmp_path / name, *common, key).succeeded()
    exported, expected = (models.stored_tensors(tmp_path / name / "hf") for name in ("one", "two"))
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
    assert runs.metrics(tmp_path / "one")[-1]["grad_norm"] > 0


async def own_loop(folder, *settings):
    """Use the trainer at every moment at which the engines may be awake. Return the log-probs that it gave."""
    small = "train.steps=2", "rollout.prompts_per_step=2", "rollout.group_size=4", "data.eval=null"
    logprobs = []
    async with megatron_rl.open_run(runs.QUICKSTART, f"output_dir={folder}", *small, *LEARNING, *settings) as run:
        for _ in run.remaining_steps():
            await run.sync()
            await run.sync()
            await run.step()  # Without gradients, this only marks the engines as outdated.
            samples = run.advantages(await run.sample())
            mini_batches = await run.prepare(samples)
            await run.sync()
            await run.forward_backward(mini_batches[0])
            with pytest.raises(megatron_rl.UserError, match="gradients"):
                await run.sample()
            await run.step()
            await run.sync()
            logprobs += await run.forward(samples)
            await run.sync()
            await run.finish_step()
            run.save()
    return np.concatenate(logprobs)


def own_loops(folder):
    return [asyncio.run(own_loop(folder / name, key)) for name, key in (("two", TWO_COPIES), ("one", ONE_COPY))]


def test_a_loop_of_ones_own_may_use_the_trainer_at_any_time(on_ranks, tmp_path):
    expected, logprobs = on_ranks(1, own_loops, tmp_path)
    np.testing.assert_array_equal(logprobs, expected)
    assert_same_training(tmp_path / "one", tmp_path / "two", steps=2)


@SLOW
def test_unfinished_responses_continue_in_asynchronous_rl(tmp_path):
    runs.quickstart(tmp_path, *LEARNING, LORA, ONE_COPY, "rollout.max_staleness=1", "train.steps=4").succeeded()
    assert max(step["staleness_max"] for step in runs.metrics(tmp_path)) == 1
    assert all(step["logprob_gap"] < 0.05 for step in runs.metrics(tmp_path))


@pytest.mark.parametrize("setting", ["rollout.sleep=false", "rollout.engine=remote", "train.stream_groups=true"])
def test_an_engine_that_cannot_take_turns_is_refused(setting):
    with pytest.raises(megatron_rl.UserError, match=r"train\.offload_weights"):
        trainers.make_config("model", f"{ONE_COPY} {setting}")
