"""The sync's check, on an engine's parameters that are cut here as vLLM documents it."""

import itertools

import pytest
import torch
from support import models

from megatron_rl.weight_sync import check
from model_bridges import slices
from model_bridges.checksums import MODULUS, checksums
from model_bridges.hf.model_config import HFModelConfig

ATTENTION, DELTA_NET = "layers.1.self_attn.", "layers.0.linear_attn."
EXPERTS = "layers.0.mlp.experts."


def checksum(tensor):
    return checksums([(slices.whole(tensor.shape), tensor)])[0]


def test_parts_add_up_and_every_rearrangement_differs():
    x = torch.randn(6, 6, 6, generator=torch.Generator().manual_seed(0))
    halves = list(itertools.product([range(2), range(2, 6)], repeat=3))
    assert sum(checksums((box, x[slices.slices(box)]) for box in halves)) % MODULUS == checksum(x)
    others = [x.permute(order) for order in itertools.permutations(range(3))]
    others += [change for dim in range(3) for change in (x.flip(dim), x.roll(1, dim), x.roll(3, dim))]
    others += [x[[1, 0, 2, 3, 4, 5]], -x]
    assert len({checksum(own) for own in others}) == len(others)


class Engine:
    """One rank of four, which is more than the two key-value heads."""

    def __init__(self, tensors, rank):
        def share(x, dim=0):
            return x.chunk(4, dim)[rank]

        q, k, v = (tensors[f"{ATTENTION}{name}_proj.weight"] for name in "qkv")
        sections = (
            *tensors[f"{DELTA_NET}in_proj_qkv.weight"].split([64, 64, 256]),
            tensors[f"{DELTA_NET}in_proj_z.weight"],
        )
        self.held = {
            "embed_tokens.weight": share(torch.nn.functional.pad(tensors["embed_tokens.weight"], (0, 0, 0, 61))),
            f"{ATTENTION}qkv_proj.weight": torch.cat([share(q), k.chunk(2)[rank // 2], v.chunk(2)[rank // 2]]),
            f"{ATTENTION}o_proj.weight": share(tensors[f"{ATTENTION}o_proj.weight"], 1),
            f"{DELTA_NET}in_proj_qkvz.weight": torch.cat([share(own) for own in sections]),
            f"{EXPERTS}w13_weight": torch.cat([share(x, 1) for x in tensors[f"{EXPERTS}gate_up_proj"].chunk(2, 1)], 1),
            f"{EXPERTS}w2_weight": share(tensors[f"{EXPERTS}down_proj"], 2),
            "norm.weight": tensors["norm.weight"],
        }

    def named_parameters(self):
        return self.held.items()


def swap_ranks(name, first, second):
    def change(engines):
        engines[first].held[name], engines[second].held[name] = engines[second].held[name], engines[first].held[name]

    return change


def on_one_rank(name, function):
    return lambda engines: engines[1].held.update({name: function(engines[1].held[name])})


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda _: None, []),
        (swap_ranks("embed_tokens.weight", 0, 1), ["embed_tokens"]),
        (swap_ranks(f"{ATTENTION}qkv_proj.weight", 0, 1), ["q_proj"]),
        (swap_ranks(f"{ATTENTION}qkv_proj.weight", 1, 2), ["q_proj", "k_proj", "v_proj"]),
        (swap_ranks(f"{ATTENTION}o_proj.weight", 2, 3), ["o_proj"]),
        (on_one_rank(f"{ATTENTION}qkv_proj.weight", lambda x: torch.cat([x[:-64], x[-32:], x[-64:-32]])), ["k_", "v_"]),
        (on_one_rank(f"{DELTA_NET}in_proj_qkvz.weight", lambda x: torch.cat([x[16:32], x[:16], x[32:]])), ["qkv"]),
        (on_one_rank(f"{EXPERTS}w13_weight", lambda x: x.roll(8, 1)), ["gate_up_proj"]),
        (on_one_rank(f"{EXPERTS}w2_weight", lambda x: x[[0, 1, 2, 5, 4, 3, 6, 7]]), ["down_proj"]),
        (on_one_rank(f"{EXPERTS}w2_weight", lambda x: x.transpose(1, 2)), ["its shape is", "down_proj"]),
        (on_one_rank("norm.weight", lambda x: x.flip(0)), ["norm"]),
    ],
)
def test_shards_experts_and_fused_parts_in_the_wrong_place_are_named(model_folder, fault, named):
    model_config = HFModelConfig.read(model_folder("moe"))
    tensors = {check.bare_name(name): x for name, x in models.stored_tensors(model_folder("moe")).items()}
    engines, sections = (
        [Engine(tensors, rank) for rank in range(4)],
        check.SentTensors.of(model_config, model_config.table()),
    )
    sent = {
        name: checksum(tensors[name])
        for name, _ in check.holdings(dict(engines[0].named_parameters()), sections, 0, 4).sums
    }
    assert len(sent) == 10
    fault(engines)
    wrong = check.mismatches(
        sent, [check.holdings(dict(own.named_parameters()), sections, rank, 4) for rank, own in enumerate(engines)]
    )
    assert [word in name for word, name in zip(named, wrong, strict=True)] == [True] * len(named)
