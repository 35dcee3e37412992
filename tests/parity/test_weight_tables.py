"""The weight tables against the model that Megatron builds."""

import pytest

from model_bridges import slices


def elements_read(folder, settings):
    from unittest import mock

    from support import trainers

    from model_bridges.hf.tensor_files import SafetensorsFolder
    from model_bridges.runtime import distributed

    with mock.patch.object(SafetensorsFolder, "read", autospec=True, side_effect=SafetensorsFolder.read) as read:
        trainer = trainers.make_trainer(folder, settings)
    held = sum(shard.parameter.numel() for shard in trainer.model.shards)
    whole = sum(slices.volume(slices.whole(shape)) for shape in trainer.weights.shapes.values())
    return distributed.gather((sum(slices.volume(call.args[2]) for call in read.call_args_list) / whole, held / whole))


def test_a_rank_reads_and_holds_only_its_shard(on_ranks, model_folder):
    for read, held in on_ranks(4, elements_read, model_folder("untied"), "parallel.tp=2 parallel.pp=2"):
        assert read == pytest.approx(0.25, abs=0.01)
        assert held == pytest.approx(0.25, abs=0.01)
