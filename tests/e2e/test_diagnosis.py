"""Train runs that are broken on purpose, and healthy ones, and read their consoles and their reports."""

import re

import pytest
from support.advice import assert_consistent, assert_console_is_consistent
from support.sabotage import CASES, train

from megatron_rl.monitor.report.page import write_report


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_the_console_and_the_report_name_the_cause(tmp_path, name, seed):
    output = train(name, seed, tmp_path / "run")
    page = write_report(tmp_path / "run").read_text()
    diagnosis = re.search(r'<section id="diagnosis">.*?</section>', page, re.DOTALL)[0]
    first_title = re.search(r"<strong>(.*?)\.</strong>", diagnosis)[1]

    cause = CASES[name].cause
    assert first_title == (cause or "Nothing looks wrong")
    if cause:
        assert cause in output
    else:
        assert not re.search("Likeliest cause|Problem:|is hacked|too high|too strong|collapsed", output), output
    assert_consistent(diagnosis)
    assert_console_is_consistent(output.splitlines())


def test_a_run_that_stops_after_a_collapse_blames_its_learning_rate(tmp_path):
    output = train("rate_too_high", 0, tmp_path / "run")
    assert re.search(r"taught the model nothing.* The learning rate is too high", output), output
    assert_console_is_consistent(output.splitlines())
