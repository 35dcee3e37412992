"""A head is one class and its line in the registry. This file is such a head, with weights that no model stores."""

import json

import torch
from support import models, runs
from support.ranks import cli

from megatron_rl.checkpoint.manifest import Progress
from megatron_rl.checkpoint.reader import Checkpoint
from megatron_rl.training.heads import registry
from megatron_rl.training.heads.base import AuxiliaryHead
from megatron_rl.training.optim.groups import ParamGroup
from model_bridges.mapping import Replicated, Source

WEIGHT = "heads.probe.weight"


class Probe(AuxiliaryHead):
    """It learns to give 1 for each trained token."""

    @classmethod
    def for_run(cls, context):
        return cls(title="The probe", weight=1, param_group=ParamGroup(name="probe", claims=WEIGHT.__eq__, clip_grad=1))

    def add_to(self, source):
        zeros = torch.zeros(source.architecture.hidden)
        return source.with_head(self.name, [Replicated.of("0", Source(WEIGHT, tuple(zeros.shape)))], {WEIGHT: zeros})

    def make_module(self, build):
        return torch.nn.ParameterList([build.stream_parameter(build.architecture.hidden)])

    def count_predictions(self, samples):
        return sum(sample.trajectory.sampled_tokens for sample in samples)

    def loss_for(self, model, batches, scale):
        def loss(index, stage, tree, hidden):
            outputs = hidden.detach()[batches[index].positions, 0] @ stage.heads[self.name][0]
            total = (outputs - 1).square().sum()
            return scale * total, total.detach().double()[None]

        return loss


def register():
    registry.HEADS.append(Probe)


def test_a_new_head_trains_resumes_and_is_exported(tmp_path):
    command = "train", runs.QUICKSTART, "rollout.prompts_per_step=2", "data.eval=null"
    for name, steps in (("whole", 2), ("run", 1), ("run", 2)):
        cli(*command, f"output_dir={tmp_path / name}", f"train.steps={steps}", prepare=register).succeeded()
    resumed, whole = (models.stored_tensors(tmp_path / name / "hf") for name in ("run", "whole"))
    torch.testing.assert_close(resumed, whole)
    assert resumed[WEIGHT].all()
    first, second = (line["probe_loss"] for line in runs.metrics(tmp_path / "run"))
    assert second < first == 1
    assert Checkpoint(tmp_path / "run/checkpoints/step_2").progress.updates_of("probe") == 2


def test_an_older_checkpoint_gives_its_count_of_mtp_updates():
    progress = Progress.model_validate({"step": 5, "updates": 5, "mtp_updates": 3})
    saved_again = Progress.model_validate(json.loads(progress.model_dump_json()))
    assert [saved_again.updates_of(group) for group in ("policy", "mtp", "probe")] == [5, 3, 0]
