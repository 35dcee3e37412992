"""A run's folder keeps a second job out, and sets an earlier attempt aside."""

import errno
import fcntl
import os

import pytest

from megatron_rl.config import Config
from megatron_rl.config.loading import validate
from megatron_rl.run.earlier_files import set_attempt_aside
from megatron_rl.run.folder import RunFolder
from model_bridges.errors import UserError


@pytest.fixture
def config(tmp_path):
    return Config.model_validate({"model": {"path": "m"}, "data": {"train": "t"}, "output_dir": tmp_path / "run"})


def test_a_folder_is_refused_only_while_another_run_holds_it(config):
    with RunFolder(config), pytest.raises(UserError, match="Another job"), RunFolder(config):
        pass
    with RunFolder(config):
        pass


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gets_a_warning_and_keeps_no_job_out(config, monkeypatch, caplog, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with RunFolder(config), RunFolder(config):
        pass
    assert f"{config.output_dir} cannot be locked" in caplog.text


def test_a_refused_folder_is_not_left_locked(config):
    (config.output_dir / "hf").mkdir(parents=True)
    refused = RunFolder(config)
    with pytest.raises(UserError, match="hf/"), refused:
        pass
    (config.output_dir / "hf").rmdir()
    with RunFolder(config):
        pass


@pytest.mark.parametrize(
    "setting",
    [
        "model.path=INPUT",
        "model.adapter=INPUT",
        "critic.path=INPUT",
        "data.chat_template=INPUT/chat_template.jinja",
        "data.digits.source=INPUT/digits",
        "algorithm.loss=INPUT/losses.py:mine",
        "rewards=[{name: reward_model, options: {path: INPUT}}]",
    ],
)
def test_an_earlier_attempt_is_set_aside_without_what_the_config_reads(tmp_path, setting):
    model = tmp_path / "initial_model"
    model.mkdir()
    (model / "config.json").touch()
    (tmp_path / "metrics.jsonl").touch()
    no_paths = {"system_prompt": "~ " + "x" * 5000, "prompt_key": "\0"}
    values = {"model": {"path": "m"}, "data": {"train": "t", **no_paths}, "output_dir": tmp_path}
    set_attempt_aside(validate(Config, values, [setting.replace("INPUT", str(model))], "test"))
    assert [path.name for path in tmp_path.glob("attempt_until_*/*")] == ["metrics.jsonl"]
