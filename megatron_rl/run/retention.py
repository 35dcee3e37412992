"""This module decides which of a run's checkpoints is the best, and which may be deleted.

Each checkpoint records the rule that it was saved under. It is deleted only if that rule and today's both allow it.
"""

import json
import logging
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint.manifest import Manifest, Progress, Retention
from megatron_rl.checkpoint.reader import saved_steps, step_of
from megatron_rl.config import Config
from megatron_rl.config.loading import load_config
from megatron_rl.monitor.metrics_file import read_steps
from model_bridges.errors import UserError

MOST_UNSCORED = 0.5
"""An evaluation in which a larger share of the episodes got no reward says too little to be the best."""
logger = logging.getLogger(__name__)

type Evaluations = Sequence[Mapping[str, Any]]
"""The lines of eval.jsonl."""


def rule_for(config: Config, fingerprints: Mapping[str, str], before: Progress) -> Retention:
    """Return the rule for the checkpoints of a run that goes on from `before`."""
    settings = config.checkpoint
    metric = settings.keep_best and settings.keep_best.removeprefix("eval/")
    is_a_loss = metric is not None and metric.rpartition("/")[2] in ("loss", "teacher_kl")
    evaluation = _evaluation_fingerprint(config, fingerprints)
    comparable_from = before.retention.comparable_from if before.retention else 0
    if before.retention and before.retention.evaluation != evaluation:
        comparable_from = before.step + 1
        if metric:
            logger.warning(
                "The held-out data or its settings have changed, so only steps after %d compete for hf_best. The best "
                "checkpoint so far is kept.",
                before.step,
            )
    return Retention(
        keep=settings.keep,
        metric=metric or None,
        lowest_is_best=settings.best_is == "lowest" or (settings.best_is == "auto" and is_a_loss),
        evaluation=evaluation,
        comparable_from=comparable_from,
    )


def comparable_scores(rule: Retention, evaluations: Evaluations) -> dict[int, float]:
    """Return the value of the rule's metric at each step whose evaluation may compete. Step 0 is the starting model."""
    if rule.metric is None:
        return {}
    return {
        line["step"]: line[rule.metric]
        for line in evaluations
        if line["step"] >= rule.comparable_from
        and line.get(rule.metric) is not None
        and (line.get("unscored_frac") or 0) <= MOST_UNSCORED
    }


def best_step(rule: Retention, evaluations: Evaluations, steps: Iterable[int]) -> int | None:
    """Return the one of `steps` with the best score. A tie goes to the earliest."""
    scores = comparable_scores(rule, evaluations)
    competing = sorted(scores.keys() & set(steps))
    choose = min if rule.lowest_is_best else max
    return choose(competing, key=scores.__getitem__, default=None)


def best_checkpoint(run: Path) -> Path:
    """Return the checkpoint in a run's folder that is best by the rule under which the run last saved."""
    saved = {step_of(path): path for path in saved_steps(run / "checkpoints")}
    if not saved:
        raise UserError(f"--best needs a run's folder, and {run} has no checkpoints/step_N. Name its output_dir.")
    progress = Manifest.read(saved[max(saved)]).progress
    # Up to release 93a7aa4, only config.yaml has the rule.
    rule = progress.retention or rule_for(load_config(run / "config.yaml"), {}, progress)
    if rule.metric is None:
        raise UserError(f"{run} was trained without checkpoint.keep_best. Name one of its checkpoints instead.")
    evaluations = read_steps(run / "eval.jsonl")
    step = best_step(rule, evaluations, saved)
    if step is None:
        raise UserError(f"No saved step of {run} has an evaluation of {rule.metric}. Name a checkpoint instead.")
    score = comparable_scores(rule, evaluations)[step]
    logger.info("Step %d has the best %s of the saved steps, %.4g.", step, rule.metric, score)
    return saved[step]


def steps_to_delete(rule: Retention, saved: Mapping[int, Retention | None], evaluations: Evaluations) -> list[int]:
    """Return the saved steps that neither today's `rule` nor their own keeps. One whose rule is unknown is kept."""
    best = {best_step(rule, evaluations, saved)}
    for earlier_rule in set(filter(None, saved.values())):
        saved_under_it = [step for step, its_rule in saved.items() if its_rule == earlier_rule]
        if earlier_rule != rule:
            best.add(best_step(earlier_rule, evaluations, saved_under_it))
        # A step that was saved before the rule came may be the best by it.
        best.add(best_step(earlier_rule, evaluations, (step for step in saved if step <= max(saved_under_it))))
    deletable = []
    for newer_steps, step in enumerate(sorted(saved, reverse=True)):
        its_rule = saved[step]
        if its_rule is None or step in best:
            continue
        if _is_too_old(its_rule, newer_steps) and _is_too_old(rule, newer_steps):
            deletable.append(step)
    return deletable


def _is_too_old(rule: Retention, newer_steps: int) -> bool:
    """Return whether a checkpoint with so many newer ones is beyond what `rule` keeps. A `keep` of 0 keeps all."""
    return 0 < rule.keep <= newer_steps


def _evaluation_fingerprint(config: Config, fingerprints: Mapping[str, str]) -> str:
    """Return a checksum of what an evaluation's scores depend on, apart from the model."""
    # Keys are named one by one, so that a key which a later release adds does not restart every run's contest.
    sampling = {"samples", "temperature", "top_p", "top_k", "max_prompts"}
    prompts = {"system_prompt", "enable_thinking", "prompt_key", "answer_key", "chat_template_kwargs"}
    described: list[Any] = [
        {name: value for name, value in fingerprints.items() if name.endswith((".eval", ".chat_template"))},
        config.eval.model_dump(mode="json", include=sampling),
        config.rollout.max_new_tokens,
    ]
    for member in config.data_sets:
        described.append(member.data.model_dump(mode="json", include=prompts))
        described.append([(reward.name, reward.weight) for reward in member.rewards])
    return f"{zlib.crc32(json.dumps(described, sort_keys=True).encode()):08x}"
