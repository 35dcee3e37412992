"""The page that compares runs, and the diagnosis of distillation."""

import os
import re
from types import SimpleNamespace

import pytest
from support.reports import evaluation, metrics, step_problems, write_run

from megatron_rl.monitor.report.command import Report
from megatron_rl.monitor.report.comparison import write_comparison
from megatron_rl.monitor.report.seeds import merge_curves
from model_bridges.errors import UserError
from unit.monitor.test_report import problems


def table(page, name):
    rows = re.findall(r"<tr><th>(.*?)</th>(.*?)</tr>", page.partition(f'id="{name}"')[2].partition("</table>")[0])
    return {title: re.findall("<td>(.*?)</td>", cells) for title, cells in rows}


def legends(page):
    charts = re.findall(r"<h3>(.*?)</h3>(.*?)</figure>", page, re.DOTALL)
    return {title: re.findall(r'<li class="series(\d+)".*?<span>(.*?)</span>', body) for title, body in charts}


def test_runs_are_drawn_together_and_their_differences_listed(tmp_path):
    a, b = tmp_path / "seed_0" / "run", tmp_path / "<b>" / "run"
    same = {"seed": 3, "output_dir": "differs"}
    write_run(a, metrics(30), None, [evaluation(30, 0.5)], optimizer={"lr": 1}, env={"options": {"key": "abc"}}, **same)
    rows = metrics(40, mine=lambda done: done)
    write_run(b, rows, None, [evaluation(40, 0.7)], optimizer={"lr": 2}, env={"options": {"key": "xyz"}}, seed=3, new=1)
    page = write_comparison([a, b]).read_text()
    differences = {"optimizer.lr": ["1", "2"], "env.options.key": ["(hidden)"] * 2, "new": ["-", "1"]}
    assert table(page, "differences") == differences
    assert table(page, "results").items() >= {"Steps": ["30", "40"], "Held-out accuracy": ["50%", "70%"]}.items()
    both = [("0", "seed_0/run"), ("1", "&lt;b&gt;/run")]
    assert [legends(page)[name] for name in ("reward_mean", "eval/accuracy", "mine")] == [both, both, both[1:]]
    assert "xyz" not in page

    (tmp_path / "empty").mkdir()
    for folders, words in (
        ([a, a], "different runs"),
        ([a, tmp_path / "empty"], "no metrics"),
        ([a, b / "x"], "folder"),
    ):
        with pytest.raises(UserError, match=words):
            write_comparison(folders)


def test_distillation_is_judged_by_its_kl_and_not_by_rewards(tmp_path):
    def distilled(kl):
        rows = metrics(60, reward_mean=lambda _: 0.3, entropy=lambda done: 1.01 - done**0.01, teacher_kl=kl)
        return [{name: x for name, x in row.items() if name != "zero_advantage_frac"} for row in rows]

    write_run(tmp_path / "falls", distilled(lambda done: 1.1 - done))
    write_run(tmp_path / "stays", distilled(lambda done: 1))
    assert (problems(tmp_path / "falls"), problems(tmp_path / "stays")) == (
        [],
        ["The KL to the teacher is not falling"],
    )
    assert not step_problems({"teacher_kl": 0.5, "zero_advantage_frac": 1, "truncated_frac": 1}, [])


def write_seed(folder, rewards, **config):
    rows = [{"step": step, "reward_mean": reward} for step, reward in enumerate(rewards, 1)]
    return write_run(folder, rows, **config)


def test_a_folder_of_runs_has_one_line_for_the_seeds_of_a_config(tmp_path):
    for seed, rewards in enumerate([[0.1, 0.2], [0.2, 0.4, 0.9], [0.6, 0.9]]):
        write_seed(tmp_path / "grpo" / f"s{seed}", rewards, seed=seed, logging={"wandb_name": f"s{seed}"})
    write_seed(tmp_path / "other", [0.3], seed=0, optimizer={"lr": 2})
    write_seed(tmp_path / "other_again", [0.4], seed=0, optimizer={"lr": 2})
    write_seed(tmp_path / "queued", [], seed=0)
    (tmp_path / "link").symlink_to(tmp_path / "other")

    path = Report(folders=[tmp_path]).write()
    assert path == tmp_path / "comparison.html"
    results = table(path.read_text(), "results")
    assert results["Runs"] == ["grpo/s0, grpo/s1, grpo/s2", "other", "other_again"]
    assert (results["Steps"], results["Reward"]) == (["2", "1", "1"], ["0.5 (0.2 to 0.9)", "0.3", "0.4"])
    assert path.read_text().count('class="band"') == 1
    assert "queued: " in path.read_text() and "--separate" in path.read_text()
    assert len(legends(Report(folders=[tmp_path], separate=True).write().read_text())["reward_mean"]) == 5


def test_the_band_spans_the_seeds_and_not_their_own_intervals():
    merged = merge_curves([{"a": {1: 0.0, 2: 1.0}, "a_low": {1: -9.0}}, {"a": {1: 4.0}}])
    assert merged == {"a": {1: 2}, "a_low": {1: 0}, "a_high": {1: 4}}


def test_watching_waits_for_the_first_step_and_writes_only_after_a_change(tmp_path, monkeypatch):
    path = tmp_path / "report.html"

    def while_it_sleeps():
        assert not path.exists()
        write_seed(tmp_path, [0.1])
        yield
        assert "1 steps" in path.read_text() and 'id="live"' in path.read_text()
        path.unlink()
        yield
        assert not path.exists()
        write_seed(tmp_path, [0.1, 0.2])
        os.utime(tmp_path / "metrics.jsonl", (1, 1))
        yield
        assert "2 steps" in path.read_text()
        raise KeyboardInterrupt

    events = while_it_sleeps()
    monkeypatch.setattr("megatron_rl.monitor.report.command.time", SimpleNamespace(sleep=lambda _: next(events)))
    assert 'id="live"' not in Report(folders=[tmp_path]).watch().read_text()
