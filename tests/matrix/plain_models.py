"""What transformers computes from a run's exports, one sequence at a time."""

import functools
import shutil

import torch
from safetensors.torch import save_file
from support import models
from support.ranks import cli

from matrix.commands import STEPS
from matrix.twins import checkpoint, weights_of
from megatron_rl.cli.verification.reference import Reference


class Models:
    """Loads a case's models into transformers, in float32."""

    def __init__(self, paths, run):
        self._paths = paths
        self._run = run
        self._load = functools.cache(lambda folder: Reference(folder, torch.float32, torch.device("cpu")))

    def named(self, name):
        return self._load(self._paths[name])

    def after(self, step):
        return self._load(self.export(step)) if step else self.named("start")

    def critic_after(self, step, base):
        """Return the critic's layers in the language model named `base`, and its head's weight."""
        folder = shutil.copytree(self._paths[base], self._run.parent / f"critic_{step}")
        weights = models.stored_tensors(folder)
        trained = weights_of(checkpoint(self._run, step) / "critic")
        score = trained.pop("score.weight")
        assert trained.keys() <= weights.keys()
        save_file(weights | trained, folder / "model.safetensors", {"format": "pt"})
        return self._load(folder), score

    def export(self, step):
        if step == STEPS:
            return self._run / "hf"
        folder = self._run.parent / f"export_{step}"
        if not folder.exists():
            cli("export", checkpoint(self._run, step), folder).succeeded()
        return folder


@torch.no_grad()
def distributions(model, trajectory, temperature=1.0):
    """Return the log-probs before each trained token, `[trained tokens, vocab]`."""
    logits = model.logits(trajectory)[:-1][trajectory.loss_mask[1:]]
    return (logits / temperature).log_softmax(-1)


def at_tokens(every, trajectory):
    tokens = torch.tensor(trajectory.token_ids[trajectory.loss_mask]).long()
    return every.gather(1, tokens[:, None])[:, 0]


@torch.no_grad()
def values(model, score, trajectory):
    """Return the value before each trained token, from a model's last hidden states and a head's weight."""
    hidden = model.model.get_decoder().norm(model.hidden_states(trajectory)[-1])
    return (hidden @ score.T)[:-1, 0][trajectory.loss_mask[1:]]
