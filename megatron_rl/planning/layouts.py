"""The parallel layout that a config describes, and whether the policy and its frozen models can have it."""

import dataclasses
from collections.abc import Mapping

from megatron_rl.config import ParallelConfig
from model_bridges.architecture import Architecture
from model_bridges.model.layout import Layout

NODE = 8
"""The GPUs in a node. The trainer's tensor parallelism stays within one, because it needs the fast links."""


def layout_of(parallel: ParallelConfig) -> Layout:
    """Return the layout that the config's `parallel` section describes."""
    return Layout(
        tp=parallel.tp,
        pp=parallel.pp,
        cp=parallel.cp,
        ep=parallel.ep,
        interleave=parallel.interleave,
        sequence=parallel.tp > 1 and parallel.sequence is not False,
        stage_layers=tuple(parallel.stage_layers) if parallel.stage_layers else None,
    )


def policy_layout(layout: Layout, model: Architecture, frozen: Mapping[str, Architecture]) -> Layout:
    """Return the policy's layout. If only a frozen model is MoE, expert parallelism is for that model alone."""
    if not model.experts and any(frozen_model.experts for frozen_model in frozen.values()):
        return dataclasses.replace(layout, ep=1)
    return layout


def layout_problem(layout: Layout, model: Architecture, frozen: Mapping[str, Architecture], ranks: int) -> str | None:
    """Return why `layout` cannot work for the policy or a frozen model on `ranks` ranks, or None if it can."""
    problem = policy_layout(layout, model, frozen).problem(model, ranks)
    if problem:
        return problem
    for path, frozen_model in frozen.items():
        problem = layout.beside(frozen_model).problem(frozen_model, ranks)
        if problem:
            return f"{path} shares the policy's layout, and {problem}"
    return None
