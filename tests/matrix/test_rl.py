"""`train` with every pair of features. Each case is held to transformers, and to plain runs on one rank."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import runs
from support.ranks import read_lines

from matrix import commands, factors, plain_models, twins
from matrix.commands import STEPS
from matrix.plain_models import at_tokens, distributions
from megatron_rl.checkpoint.reader import open_model
from megatron_rl.records import CRASH_NOTE, Trajectory
from megatron_rl.rollout.replay import Replay
from megatron_rl.run import tiny

pytestmark = pytest.mark.slow
USER = tiny.TOKENS.index("<|user|>")
FOR_VLLM = "rollout.prompts_per_step=2", "rollout.group_size=2", "eval.max_prompts=1"
"""On a CPU, each of its tokens takes about a tenth of a second."""


@pytest.mark.parametrize("case", factors.rl_cases(), ids=factors.name_of)
def test_a_combination(case, inputs, fork_server, tmp_path):
    paths = inputs.of(case, tmp_path)
    run, sampled, replayed = (tmp_path / name for name in ("run", "sampled", "replayed"))
    plain = commands.plain(case)

    on_policy = {"engine": "transformers", "schedule": "on_policy", "drafts": "off", "routes": "off"}
    smaller = FOR_VLLM if factors.runs_vllm(case) else ()
    commands.train(plain | on_policy, paths, sampled, *smaller)
    if case["engine"] == "replay":
        commands.train(case, paths, run, f"rollout.replay_path={sampled / 'rollouts'}")
        if not rounds_as_its_replay(case):
            commands.train(plain, paths, replayed, f"rollout.replay_path={sampled / 'rollouts'}")
        twins.assert_same_training(run, sampled if rounds_as_its_replay(case) else replayed, case["dtype"])
        assert_agrees_with_transformers(case, paths, run, recording=sampled)
        return

    commands.train(case, paths, run, *smaller)
    assert_features_were_used(case, run)
    assert_agrees_with_transformers(case, paths, run, recording=run)

    replay = {"engine": "replay"} | ({"schedule": "on_policy"} if case["schedule"] == "streamed" else {})
    recording = f"rollout.replay_path={run / 'rollouts'}"
    commands.train(plain | replay, paths, replayed, recording)
    compared = run
    if not rounds_as_its_replay(case):
        compared = tmp_path / "replayed_with_features"
        commands.train(case | replay | {"one_copy": "off"}, paths, compared, recording)
    twins.assert_same_training(compared, replayed, case["dtype"], with_mtp=not may_train_mtp(case))

    assert rows_of(run) == rows_of(sampled)
    # With transformers, a reply depends only on its seed and on the weights.
    rounds_differently = (case["dtype"], case["schedule"]) == ("bfloat16", "streamed")
    if not factors.runs_vllm(case) and case["schedule"] not in factors.ASYNCHRONOUS and not rounds_differently:
        assert [line["token_ids"] for line in lines_of(run)] == [line["token_ids"] for line in lines_of(sampled)]
        twins.assert_same_evaluation(run, sampled, case["dtype"])


def rounds_as_its_replay(case):
    """In bfloat16, other micro-batches round differently. Such a case's features are compared between two replays.

    A run that samples leaves each group with its replica, and a streamed one packs its groups as they finish.
    """
    if case["dtype"] == "float32":
        return True
    return factors.replicas_of(case) == 1 and case["schedule"] != "streamed"


def may_train_mtp(case):
    return case["mtp"] == "auto" and case["drafts"] == "on"


def lines_of(run):
    return [line for step in range(1, STEPS + 1) for line in read_lines(run / "rollouts" / f"step_{step}.jsonl")]


def rows_of(run):
    return [(line["step"], line["row"]) for line in lines_of(run) if not line.get("episode_step")]


def assert_features_were_used(case, run):
    lines = lines_of(run)
    last = runs.metrics(run)[-1]
    assert any("images" in line for line in lines) == (case["media"] != "text")
    assert any(line.get("share", 1) < 1 for line in lines) == (case["env"] == "compaction")
    assert any(line.get("agent") == "b" for line in lines) == (case["env"] == "agents")
    assert any("versions" in line for line in lines) == (case["schedule"] in factors.ASYNCHRONOUS)
    assert any("routes" in line for line in lines) == (case["routes"] == "on")
    assert any("top_ids" in line for line in lines) == (case["centering"] == "on")
    assert any("mask_ids" in line for line in lines) == (case["masks"] == "on")
    assert any("teacher_prompt" in line for line in lines) == case["teacher"].startswith("self")
    assert ("mtp_loss" in last) == (case["mtp"] == "on" or may_train_mtp(case))
    assert any("draft_acceptance_rate" in step for step in runs.metrics(run)) == (case["drafts"] == "on")
    assert not any(CRASH_NOTE in line.get("notes", ()) for line in lines)
    assert last["grad_norm"] > 0


def assert_agrees_with_transformers(case, paths, run, recording):
    """Check the engine's log-probs under each version of the weights, and each step's metrics before its update."""
    loaded = plain_models.Models(paths, run)
    replay = Replay(recording / "rollouts", open_model(str(paths["model"])))
    temperature = 0.8 if case["masks"] == "on" else 1.0
    errors = []
    stale_errors = []
    warmup_steps = int(case["algorithm"] == "ppo_critic_path")
    for step, metrics in enumerate(runs.metrics(run), 1):
        lines = read_lines(recording / "rollouts" / f"step_{step}.jsonl")
        played = [(group, trajectory) for group in replay.groups(step) for trajectory in group.trajectories]
        trained = []
        for line, (group, trajectory) in zip(lines, played, strict=True):
            if trajectory.sampled_tokens:
                errors.append(engine_errors(loaded, line, trajectory, temperature))
                stale_errors.append(engine_errors(loaded, line, trajectory, temperature, age=1 + warmup_steps))
                trained.append((group, trajectory))
        # The routes would have to be forced on transformers.
        if case["dtype"] == "float32" and case["routes"] == "off":
            expected = expected_metrics(case, loaded, step, trained, temperature)
            assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4), step

    errors = torch.cat(errors)
    if case["dtype"] == "float32" and not factors.runs_vllm(case):
        assert errors.max() < 1e-4
    else:
        # In bfloat16, a few tokens go to other experts.
        assert errors.median() < 0.03
    stale_errors = torch.cat(stale_errors)
    if len(stale_errors):
        # So an engine that had missed an update would not pass.
        assert errors.median() < stale_errors.median() / 2
    else:
        assert warmup_steps and case["schedule"] in factors.ASYNCHRONOUS


def under_masks(every, trajectory):
    candidates = trajectory.candidates
    if candidates is None or candidates.mask_sizes is None:
        return every
    sizes = candidates.mask_sizes[trajectory.loss_mask]
    is_kept = torch.zeros_like(every, dtype=torch.bool)
    is_kept[np.repeat(np.arange(len(sizes)), sizes), candidates.mask_ids] = True
    return every.masked_fill(~is_kept, -torch.inf).log_softmax(-1)


def with_hint(trajectory, answer):
    """Put the system message of `hints.before_the_image` in front of the user's. Each digit is its own token id."""
    hint = [USER, *map(int, answer * 3)]
    position = list(trajectory.token_ids).index(USER)
    return Trajectory(
        np.insert(trajectory.token_ids, position, hint),
        np.insert(trajectory.loss_mask, position, [False] * len(hint)),
        images=tuple(replace(image, start=image.start + len(hint)) for image in trajectory.images),
    )


def engine_errors(loaded, line, trajectory, temperature, age=0):
    """Return how far the engine's log-probs are from those of the weights that the recording says they came from.

    With an `age`, weights that are so many updates older are used, and tokens that have none are left out.
    """
    versions = np.full(trajectory.sampled_tokens, line["step"] - 1)
    if "versions" in line:
        versions = np.array(line["versions"])[np.array(line["loss_mask"], bool)]
    assert set(versions) <= {line["step"] - 2, line["step"] - 1}
    recorded = torch.tensor(trajectory.logprobs[trajectory.loss_mask])
    errors = [torch.zeros(0)]
    for version in set(versions[versions >= age]):
        every = under_masks(distributions(loaded.after(version - age), trajectory, temperature), trajectory)
        errors.append((at_tokens(every, trajectory) - recorded).abs()[versions == version])
        if "top_ids" in line:
            ids = torch.tensor(line["top_ids"]).long()
            top_errors = (every.gather(1, ids.clamp(min=0)) - torch.tensor(line["top_logprobs"])).abs()
            errors.append(top_errors[(ids >= 0) & torch.tensor(versions == version)[:, None]])
    return torch.cat(errors)


def expected_metrics(case, loaded, step, trained, temperature):
    """Return those of a step's metrics that depend only on the weights that it began with."""
    policy = loaded.after(step - 1)
    has_critic = case["algorithm"].startswith("ppo")
    is_warming_up = case["algorithm"] == "ppo_critic_path" and step == 1
    by_token = {}

    def note(name, values):
        by_token.setdefault(name, []).append(values)

    if has_critic and step > 1:
        base = "model" if case["algorithm"] == "ppo" else "other_model"
        critic, score = loaded.critic_after(step - 1, base)
        for _, trajectory in trained:
            note("value_mean", plain_models.values(critic, score, trajectory))
    for group, trajectory in trained if case["updates"] == "off" and not is_warming_up else ():
        every = distributions(policy, trajectory, temperature)
        note("entropy", -(every.exp() * every).sum(-1))
        if case["kl"] != "off":
            reference = loaded.named("start" if case["kl"] == "start" else "other_model")
            difference = at_tokens(distributions(reference, trajectory, temperature) - every, trajectory)
            note("kl", (difference.exp() - difference - 1).clamp(max=10))
        if case["teacher"] != "off":
            teacher = {"self": policy, "self_frozen": loaded.named("start"), "top_k": loaded.named("other_model")}
            read = with_hint(trajectory, group.answer) if trajectory.teacher_prompt else trajectory
            of_teacher = distributions(teacher[case["teacher"]], read, temperature)
            note("teacher_kl", at_tokens(under_masks(every, trajectory) - of_teacher, trajectory))
    return {name: float(torch.cat(values).mean()) for name, values in by_token.items()}
