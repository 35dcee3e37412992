"""The memory that a run plans for, with pretend readings of `torch.cuda`."""

import contextlib
import types
from unittest import mock

import pytest
import torch

from megatron_rl.planning import gpu_memory
from megatron_rl.run.fitting import Hardware
from model_bridges.runtime import distributed

GIB = 1 << 30


class Card:
    """A GPU as the driver and torch's allocator report it. Sizes are in GiB."""

    def __init__(self, total, *, others=0.0, contexts=0.5):
        self.total = total
        self.others = others
        self.contexts = contexts
        self.cached = 0.0
        self.fraction = 1.0
        self.is_integrated = False
        self.freed_while_waiting = []

    def mem_get_info(self, device=None):
        return (self.total - self.others - self.contexts - self.cached) * GIB, self.total * GIB

    def empty_cache(self):
        self.cached = 0.0

    def wait(self, seconds):
        if self.freed_while_waiting:
            self.others -= self.freed_while_waiting.pop(0)


@contextlib.contextmanager
def installed(card, *, index=0):
    cuda = types.SimpleNamespace(
        is_available=lambda: True,
        mem_get_info=card.mem_get_info,
        empty_cache=card.empty_cache,
        memory_reserved=lambda: card.cached * GIB,
        memory_allocated=lambda: 0,
        get_per_process_memory_fraction=lambda: card.fraction,
        get_device_properties=lambda device: card,
    )
    with (
        mock.patch.object(gpu_memory, "torch", types.SimpleNamespace(cuda=cuda)),
        mock.patch.object(gpu_memory, "time", types.SimpleNamespace(sleep=card.wait)),
        mock.patch.object(gpu_memory, "_measured", []),
        mock.patch.object(distributed, "device", lambda: torch.device("cuda", index)),
    ):
        yield card


def planned_gib():
    planned = Hardware.measure().gpu_bytes
    # The engines are sized from this figure.
    assert gpu_memory.device_bytes() == planned
    return planned / GIB


@pytest.mark.parametrize("context", [0.25, 0.5, 0.9])
def test_an_empty_card_counts_whole_as_in_the_plan_command(context, caplog):
    with installed(Card(80, contexts=context)):
        assert planned_gib() == 80
    assert not caplog.records


def test_what_other_programs_hold_is_left_out_and_logged(caplog):
    with installed(Card(80, others=56)):
        assert planned_gib() == 24
    (record,) = caplog.records
    assert all(figure in record.getMessage() for figure in ("80.0", "56.0", "24.0"))


def test_the_engines_of_a_run_do_not_lower_the_figure_once_it_is_measured():
    with installed(Card(80, others=8)) as card:
        planned_gib()
        card.others += 40
        assert gpu_memory.device_bytes() == 72 * GIB


@pytest.mark.parametrize(("others", "expected"), [(0, 40), (20, 40), (56, 24)])
def test_a_limit_of_torchs_allocator_is_not_counted_twice(others, expected):
    with installed(Card(80, others=others)) as card:
        card.fraction = 0.5
        assert planned_gib() == expected


@pytest.mark.parametrize("others", [0, 10])
def test_a_second_run_gets_what_the_first_has_cached_and_loaded(others):
    with installed(Card(80, others=others)) as card:
        first = planned_gib()
        card.cached = 30
        card.contexts += 1.25
        assert planned_gib() == planned_gib() == first


def test_a_second_run_sees_programs_that_have_come_or_gone():
    with installed(Card(80, others=10)) as card:
        planned_gib()
        card.contexts += 1.5
        card.others = 40
        assert planned_gib() == 40
        card.others = 0
        assert 78 <= planned_gib() <= 80


def test_a_restart_waits_for_the_engines_that_are_exiting(caplog):
    with installed(Card(80, others=60)) as card:
        card.freed_while_waiting = [20, 40]
        assert planned_gib() == 80
    assert not caplog.records


def test_the_page_cache_does_not_count_against_a_gpu_that_shares_the_hosts_memory():
    with installed(Card(120, others=100)) as card:
        card.is_integrated = True
        assert planned_gib() == 120


def planned_by_each_rank(cards, indices):
    distributed.join()
    index = indices[distributed.rank()]
    with installed(Card(**cards[index]), index=index):
        return distributed.gather(planned_gib())


@pytest.mark.parametrize(
    ("cards", "indices", "expected"),
    [
        ([{"total": 80, "contexts": 1.4}], [0, 0], 40),
        ([{"total": 80, "contexts": 1.0, "others": 20}], [0, 0], 30),
        ([{"total": 80}, {"total": 80, "others": 30}], [0, 1], 50),
        ([{"total": 80, "others": 30}, {"total": 24}], [0, 1], 24),
    ],
)
def test_all_ranks_plan_for_the_least_that_any_has(on_ranks, cards, indices, expected):
    assert on_ranks(2, planned_by_each_rank, cards, indices) == [expected, expected]


@pytest.mark.parametrize(("others", "available"), [(0, 0.97 * 140 - 0.5), (116, 0.97 * 24 - 0.5)])
def test_a_pass_leaves_the_margin_that_its_plan_left(others, available):
    with installed(Card(140, others=others)) as card:
        planned_gib()
        card.cached = 5
        assert gpu_memory.available_bytes() / GIB == pytest.approx(available)
