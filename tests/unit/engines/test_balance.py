import contextlib

import numpy as np
import pytest

from megatron_rl.engines import acceptance
from megatron_rl.engines.balance import Balance
from megatron_rl.records import Generation


def test_a_group_stays_with_its_engine_and_a_new_one_goes_where_least_is_left():
    balance = Balance()
    with contextlib.ExitStack() as running:

        def start(slot, tokens, engines="ab"):
            return running.enter_context(balance.engine_for(slot, tokens, engines))

        with balance.engine_for(1, 5000, "ab") as finished:
            assert finished == "b"
        assert [start(0, 900), start(0, 900), start(2, 100), start(4, 100), start(1, 1)] == list("aabbb")
        assert [start(0, 1, "bc"), start(0, 1, "abc")] == ["c", "c"]


def test_an_assigned_slot_goes_to_its_engine_however_busy_until_that_is_lost():
    balance = Balance()
    balance.assign(-1, "a")
    with balance.engine_for(0, 5000, "a"), balance.engine_for(-1, 8, "ab") as busy:
        assert busy == "a"
    with balance.engine_for(-1, 8, "b") as survivor:
        assert survivor == "b"


def test_a_collapse_of_acceptance_gets_one_warning(monkeypatch):
    warnings, rates, counter = [], [], acceptance.Acceptance()
    monkeypatch.setattr(acceptance.logger, "warning", lambda text, *values: warnings.append(text % values))
    monkeypatch.setattr(acceptance.distributed, "gather", lambda own: [own])
    for passes in (4, 5, 8, 12):
        drafts = {"drafted": 3 * passes, "accepted": 12 - passes}
        counter.count(Generation(np.zeros(13), np.zeros(13), False, draft_steps=passes, **drafts))
        rates.append(counter.reduce_and_reset())
    assert [step["draft_tokens_per_pass"] for step in rates] == [3, 2.4, 1.5, 1]
    assert [step["draft_acceptance_rate"] for step in rates] == [8 / 12, 7 / 15, 4 / 24, 0]
    assert counter.reduce_and_reset() == {}
    assert len(warnings) == 1
    assert all(word in warnings[0] for word in ("17%", "67%", "train.mtp_weight"))


def test_a_batch_that_is_faster_without_drafts_gets_no_warning(monkeypatch):
    counter = acceptance.Acceptance()
    monkeypatch.setattr(acceptance.logger, "warning", lambda *_: pytest.fail("it warned"))
    monkeypatch.setattr(acceptance.distributed, "gather", lambda own: [own])
    counter.count(Generation(np.zeros(501), np.zeros(501), False, draft_steps=10, drafted=30, accepted=20))
    assert counter.reduce_and_reset() == {"draft_tokens_per_pass": 500 / 480, "draft_acceptance_rate": 2 / 3}


def test_decode_steps_after_a_replys_end_do_not_skew_the_tokens_per_step(monkeypatch):
    counter = acceptance.Acceptance()
    monkeypatch.setattr(acceptance.distributed, "gather", lambda own: [own])
    counter.count(Generation(np.zeros(5), np.zeros(5), False, passes=1, draft_steps=8, drafted=24, accepted=16))
    assert counter.reduce_and_reset() == {"draft_tokens_per_pass": 3, "draft_acceptance_rate": 2 / 3}
