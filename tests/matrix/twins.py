"""Compares two runs that must have trained alike."""

import pytest
import torch
from support import runs
from support.ranks import read_lines

from matrix.commands import STEPS
from megatron_rl.checkpoint.reader import open_model
from model_bridges import slices

TOLERANCE = {"float32": 1e-3, "bfloat16": 1e-3}
"""As a share of a metric, or of how far a tensor has moved."""
OF_THE_MACHINE = ("time_", "mfu", "tokens_computed", "sync_bytes", "logprob_gap", "staleness_", "draft_", "memory")
"""The metrics that depend on where and how a run was computed."""


def checkpoint(run, step):
    return run / "checkpoints" / f"step_{step}"


def weights_of(folder):
    """Return all of a checkpoint's weights, with its encoder and its heads, and with any adapters merged in."""
    stored = open_model(str(folder)).stored
    return {name: stored.read(name, slices.whole(spec.shape)).float() for name, spec in stored.specs.items()}


def assert_same_training(run, twin, dtype, *, with_mtp=True):
    """Compare every step's metrics, and the last weights of the policy and the critic."""
    tolerance = TOLERANCE[dtype]
    assert_same_metrics(runs.metrics(run), runs.metrics(twin), tolerance)
    assert (checkpoint(run, STEPS) / "critic").exists() == (checkpoint(twin, STEPS) / "critic").exists()
    for part in ("", "critic"):
        if (checkpoint(twin, STEPS) / part).exists():
            first, expected = (weights_of(checkpoint(twin, step) / part) for step in (1, STEPS))
            found = weights_of(checkpoint(run, STEPS) / part)
            if not with_mtp:
                found |= {name: weight for name, weight in expected.items() if name.startswith("mtp.")}
            _assert_same_weights(found, expected, first, tolerance)


def assert_same_evaluation(run, twin, dtype):
    assert_same_metrics(*(read_lines(each / "eval.jsonl")[-1:] for each in (run, twin)), TOLERANCE[dtype])


def assert_same_metrics(found, expected, tolerance):
    assert [line["step"] for line in found] == [line["step"] for line in expected]
    for line, expected_line in zip(found, expected, strict=True):
        wanted = {name: value for name, value in expected_line.items() if not name.startswith(OF_THE_MACHINE)}
        if abs(wanted.get("margin", 1)) < 1e-5:
            # While the policy is the reference, rounding decides which side of a pair is ahead.
            del wanted["pair_accuracy"]
        numbers = {name: value for name, value in wanted.items() if value is not None}
        own_numbers = {name: line[name] for name in wanted if line[name] is not None}
        assert own_numbers == pytest.approx(numbers, rel=tolerance, abs=tolerance / 10)


def _assert_same_weights(found, expected, first, tolerance):
    assert found.keys() == expected.keys()
    assert any(not torch.equal(expected[name], first[name]) for name in expected)
    errors = {}
    for name, weight in expected.items():
        rounding = STEPS * torch.finfo(torch.float32).eps * weight.norm()
        error = (found[name] - weight).norm()
        moved = (weight - first[name]).norm()
        if error > tolerance * moved + rounding:
            errors[name] = float(error / moved)
    assert not errors
