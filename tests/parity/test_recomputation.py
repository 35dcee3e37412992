"""Selective and nested recomputation free what they should, and change no gradient."""

from unittest import mock

import pytest
import torch
from support import trainers
from support.models import awkward_samples
from torch.multiprocessing.reductions import StorageWeakRef

from megatron_rl.planning.memory import Activations
from megatron_rl.training import passes
from model_bridges.model.layers.recomputation import KEEP_ALL, Recomputation
from model_bridges.model.layers.stack import Layer


def parity(folder, settings, recomputation):
    with mock.patch.object(Activations, "recomputation", return_value=recomputation):
        return trainers.parity(folder, settings)


@pytest.mark.parametrize(
    "recomputation", [Recomputation(True, layers=1), Recomputation(True, layers=8, nested=True)], ids=["some", "nested"]
)
@pytest.mark.parametrize(
    ("ranks", "model", "settings"),
    [
        (1, "llama", ""),
        (4, "moe", "parallel.tp=2 parallel.cp=2 parallel.ep=2"),
        (4, "tied", "parallel.tp=2 parallel.pp=2"),
    ],
)
def test_gradients_match_transformers(on_ranks, model_folder, ranks, model, settings, recomputation):
    logprob_error, tensor, gradient_error, _ = on_ranks(ranks, parity, model_folder(model), settings, recomputation)
    assert logprob_error < 1e-4
    assert gradient_error < 1e-3, tensor


def kept_at_the_head(folder, recomputation):
    """How many tensors were marked, how many of them live when the forward pass ends, and the gradient."""
    trainer, storages, alive, cheap = trainers.make_trainer(folder), [], [], Recomputation.cheap

    def noting(*arguments):
        result = cheap(*arguments)
        storages.extend(
            StorageWeakRef(x.untyped_storage()) for x in (result if isinstance(result, tuple) else [result])
        )
        return result

    def finish(_, head):
        alive.append(sum(not storage.expired() for storage in storages))
        return head.loss(lambda _, logprobs, __: logprobs.sum()), torch.zeros(1)

    with mock.patch.object(Recomputation, "cheap", noting):
        passes.run(trainer.model, trainer.prepare(awkward_samples()).batches, 1.0, finish, recomputation)
    return len(storages), alive, torch.cat([slot.gradient for slot in trainer.optimizer.slots]).numpy()


def test_marked_tensors_are_gone_before_the_backward_pass(on_ranks, model_folder):
    (marked, alive, gradient), (_, alive_without, plain_gradient) = (
        on_ranks(1, kept_at_the_head, model_folder("untied"), own) for own in (Recomputation(selective=True), KEEP_ALL)
    )
    assert marked == 8 + 2 * 4 + 2 * 2 and alive == [0] and alive_without[0] >= 8 + 2 + 2
    assert (gradient == plain_gradient).all()


def inputs_kept_at_the_head(folder, settings, nested):
    """How many of the eight layers' inputs live when the forward pass ends, and the gradient."""
    trainer = trainers.make_trainer(folder, settings)
    inputs = []
    alive = []
    for layer in trainer.model.stages[0].modules():
        if isinstance(layer, Layer):
            layer.register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage())))

    def finish(_, head):
        alive.append(sum(not storage.expired() for storage in inputs))
        return head.loss(lambda _, logprobs, __: logprobs.sum()), torch.zeros(1)

    recomputation = Recomputation(selective=True, layers=8, nested=nested)
    passes.run(trainer.model, trainer.prepare(awkward_samples()).batches, 1.0, finish, recomputation)
    return alive, torch.cat([slot.gradient for slot in trainer.optimizer.slots]).numpy()


@pytest.mark.parametrize("settings", ["", "model.lora_rank=4 model.dtype=bfloat16"])
def test_nested_checkpoints_keep_one_input_per_span(on_ranks, model_folder, settings):
    alive, gradient = on_ranks(1, inputs_kept_at_the_head, model_folder("untied"), settings, True)
    alive_without, plain_gradient = on_ranks(1, inputs_kept_at_the_head, model_folder("untied"), settings, False)
    assert (alive, alive_without) == ([4], [8])
    assert gradient.any()
    assert (gradient == plain_gradient).all()
