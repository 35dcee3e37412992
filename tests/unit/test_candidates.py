"""The sampler's candidates and the teacher's prompt in a recording, and the keys that turn them on."""

import pytest
from support.ranks import write_lines
from support.trainers import make_config

from megatron_rl.checkpoint.reader import open_model
from megatron_rl.rollout.replay import Replay
from megatron_rl.run import tiny
from model_bridges.errors import UserError

LINE = {
    "group": 0,
    "reward": 1,
    "token_ids": [1, 2, 3, 4],
    "loss_mask": [0, 1, 0, 1],
    "mask_sizes": [1, 3],
    "mask_ids": [2, 5, 4, 6],
    "top_ids": [[2, -1], [5, 4]],
    "top_logprobs": [[0, 0], [-0.5, -1.5]],
    "teacher_prompt": {"token_ids": [7, 8], "replaces": 1},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny.write_tiny_model(folder, 0)
    return open_model(str(folder))


def test_a_lines_candidates_follow_its_tokens(tmp_path, model):
    (group,) = Replay(write_lines(tmp_path / "a.jsonl", [LINE]), model).groups(1)
    (trajectory,) = group.trajectories
    assert trajectory.candidates.mask_sizes.tolist() == [0, 1, 0, 3]
    last = trajectory.candidates.at(trajectory.token_ids == 4)
    assert (last.mask_ids.tolist(), last.top_ids.tolist()) == ([5, 4, 6], [[5, 4]])


@pytest.mark.parametrize(
    "change",
    [
        {"mask_sizes": [4]},
        {"mask_sizes": [0, 4]},
        {"mask_ids": None},
        {"mask_ids": "not base64"},
        {"mask_ids": "AAA="},
        {"mask_ids": [2, 5, 4, 99]},
        {"mask_ids": [2, 5, 4, 2**70]},
        {"mask_ids": [2, 5, 4, 4]},
        {"mask_ids": [2, 5, 7, 6]},
        {"top_ids": [[2], [5, 4]]},
        {"top_ids": [[2, -1], [5, 5]]},
        {"top_ids": [[2, -1], [5, 9]]},
        {"top_logprobs": None},
        {"top_logprobs": [[0, 0], [0.6, 0.2]]},
        {"top_logprobs": [[0, 0], [-0.1, -0.1]]},
        {"top_logprobs": [[0, 0], [float("nan"), -1]]},
        {"teacher_prompt": {"token_ids": [99], "replaces": 1}},
        {"teacher_prompt": {"token_ids": [7], "replaces": 2}},
        {"teacher_prompt": {"token_ids": [7], "replaces": 1, "image_starts": [0]}},
    ],
    ids=str,
)
def test_a_bad_field_is_named_with_its_line(tmp_path, model, change):
    with pytest.raises(UserError, match=f"line 2.*{next(iter(change))}"):
        Replay(write_lines(tmp_path / "a.jsonl", [LINE, LINE | change]), model)


@pytest.mark.parametrize(
    ("settings", "records", "top_k"),
    [
        ("", False, 0),
        ("rollout.top_p=0.9", True, 256),
        ("rollout.top_k=20", True, 20),
        ("rollout.top_p=0.9 rollout.sampling_mask=false", False, 0),
    ],
)
def test_masks_are_on_by_default_with_top_p_or_top_k(settings, records, top_k):
    rollout = make_config("m", settings).rollout
    assert (rollout.records_masks, rollout.training_top_k) == (records, top_k)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ("rollout.top_k=5000", "sampling_mask"),
        ("rollout.top_k=5 rollout.vllm.logprobs_mode=raw_logprobs", "logprobs_mode"),
        ("rollout.top_k=5 rollout.sampling_mask=false algorithm.correction=score_centering", "sampling_mask"),
        ("algorithm.correction=score_centering algorithm.correction_level=sequence", "correction_level"),
        ("teacher.path=self", "prompt"),
        ("teacher.prompt=a.py:b", "path"),
        ("teacher.path=self teacher.prompt=hint", "prompt"),
        ("teacher.path=other teacher.frozen=true", "frozen"),
        ("teacher.path=self teacher.prompt=a.py:b teacher.engine=remote", "engine"),
        ("teacher.path=self teacher.prompt=a.py:b teacher.frozen=true reference.path=other", "reference.path"),
    ],
)
def test_settings_that_do_not_fit_together_are_refused(settings, key):
    with pytest.raises(UserError, match=key):
        make_config("m", settings)
