"""`train.offload_weights` frees real GPU memory, and gives a real vLLM the same weights."""

import gc
import json
import re

import pytest
import torch
from support import runs, trainers
from support.gpu import ONE_CARD, ONLY_ON_GPU, SMALL, random_model, with_tiny_tokenizer
from support.models import awkward_samples

from gpu.test_engines import train
from megatron_rl.training.optim.groups import POLICY
from megatron_rl.training.trainer import _sum_of_logprobs
from model_bridges.weights import ShardedWeights

pytestmark = ONLY_ON_GPU
LORA = "model.lora_rank=16"


def take_turns(folder, settings):
    trainer = trainers.make_trainer(folder, f"model.dtype=bfloat16 train.offload_weights=true {settings}")
    _, norm = trainer.backward(trainer.prepare(awkward_samples()), _sum_of_logprobs)
    trainer.step(1e-2, {POLICY: norm})
    parameters = [shard.parameter for shard in trainer.model.shards]
    before = [parameter.detach().cpu() for parameter in parameters]
    weight_bytes = sum(parameter.nbytes for parameter in parameters)
    regions = [(name, region) for name, parts in trainer.weights.parts().items() for region in parts]
    on_gpu = ShardedWeights(trainer.model)
    expected = [on_gpu.read(name, region).cpu() for name, region in regions]
    del on_gpu

    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    trainer.weights.offload()
    # Small weights share their segments with other tensors.
    assert reserved - torch.cuda.memory_reserved() > 0.8 * weight_bytes
    for (name, region), values in zip(regions, expected, strict=True):
        assert torch.equal(trainer.weights.read(name, region).cpu(), values), name

    trainer.weights.reload()
    assert all(torch.equal(parameter.cpu(), values) for parameter, values in zip(parameters, before, strict=True))


@pytest.mark.parametrize("settings", ["", LORA], ids=["full", "lora"])
def test_the_memory_goes_back_to_the_driver_and_the_weights_keep_their_bits(on_ranks, tmp_path, settings):
    on_ranks(1, take_turns, random_model(tmp_path / "model", **SMALL), settings)


def memory_of_loading(folder):
    """Return the most memory that loading took from the driver and what it kept, as multiples of the weights."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    trainer = trainers.make_trainer(folder, "model.dtype=bfloat16 optimizer.offload=true")
    weight_bytes = sum(shard.parameter.nbytes for shard in trainer.model.shards)
    return [(size - before) / weight_bytes for size in (torch.cuda.max_memory_reserved(), torch.cuda.memory_reserved())]


def test_offloaded_master_weights_leave_their_memory_to_an_engine_that_is_starting(on_ranks, tmp_path):
    most, kept = on_ranks(1, memory_of_loading, random_model(tmp_path / "model"))
    assert most < 4.5, "two copies of the weights, and float32 gradients"
    assert kept < 3.5, "one copy of the weights, and float32 gradients"


@pytest.mark.parametrize(
    ("size", "ranks", "settings"),
    [
        ("2B", 1, [LORA, "algorithm.kl_coef=0.04", "optimizer.lr=1e-3"]),
        ("2B", 1, ["optimizer.offload=true"]),
        ("35B-A3B, four layers", 1, [LORA, "train.replay_routes=true"]),
        ("2B", 2, [LORA, "parallel.pp=2", "rollout.tp=2", f"rollout.vllm={json.dumps(ONE_CARD)}"]),
    ],
    ids=["lora", "full", "experts", "two_ranks"],
)
def test_vllm_and_the_trainer_take_turns(tmp_path, size, ranks, settings):
    """GPU runs differ in their last bits, so this relies on the sync's checksums and on `logprob_gap`."""
    shapes = SMALL if size == "2B" else {"num_experts": 16}
    model = with_tiny_tokenizer(random_model(tmp_path / "model", size, **shapes))
    output = train(tmp_path / "run", model, "train.offload_weights=true", *settings, ranks=ranks)
    assert re.search(r"vLLM \(.* asleep", output)
    assert len(runs.metrics(tmp_path / "run")) == 3
