"""verl is given the benchmark's work, and its figures are read fairly."""

import itertools

import pytest
from benchmarks import learning, verl_job, verl_peer
from benchmarks.rows import ROWS
from support.ranks import ROOT

from megatron_rl.config.loading import load_config

STEP_ROWS = {name: row.workload for name, row in ROWS.items() if row.kind == "steps"}


@pytest.mark.parametrize("row", STEP_ROWS)
def test_verl_gets_our_lengths_but_never_a_step_of_one_length(row):
    workload = STEP_ROWS[row]
    ours = list(itertools.islice(workload.lengths(), workload.prompts * workload.group))
    theirs = verl_peer.step_lengths(workload)
    assert len(set(theirs)) > 1
    assert theirs[1:] == ours[1:]
    assert ours[0] - theirs[0] == (0 if workload.median_tokens else 1)


def test_the_start_of_its_workers_and_saving_are_no_part_of_verls_training_time(tmp_path, monkeypatch):
    seconds = {"gen": 1, "old_log_prob": 2, "adv": 4, "update_actor": 8, "update_weights": 16}
    seconds |= {"save_checkpoint": 32, "step": 100}
    logged = {"critic/score/mean": 0.5} | {f"timing_s/{name}": value for name, value in seconds.items()}
    monkeypatch.setattr(verl_job, "train", lambda *_: [logged])
    monkeypatch.setattr(learning, "locate_weights", lambda _: tmp_path)
    (tmp_path / "global_step_1" / "actor" / "huggingface").mkdir(parents=True)
    config = load_config(ROOT / "configs" / "gsm8k_smollm2_360m.yaml")
    assert learning.train_verl(config, [], tmp_path, tmp_path, []) == [learning.Step(reward=0.5, seconds=31)]
