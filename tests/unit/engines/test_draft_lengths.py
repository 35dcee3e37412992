"""The choice of draft lengths, on a simulated engine whose best choice is known."""

import collections

import numpy as np
import pytest

from megatron_rl.engines.draft_lengths import STEPS_BETWEEN_TRIALS, DraftLengths

LENGTHS = range(4)


def step_seconds(batch, length):
    """A draft token costs a tenth of a step in a small batch, and more than a whole step in a batch of 512."""
    plain = 3.7 + 0.03 * batch
    return plain + length * (0.4 + 0.04 * batch)


def tokens_per_second(batch, length, rate):
    return sum(rate**position for position in range(length + 1)) / step_seconds(batch, length)


class Engine:
    """It has noisy times and an occasional long pause. As in vLLM, a choice takes effect two steps later."""

    def __init__(self):
        self.lengths = DraftLengths(max(LENGTHS))
        self.generator = np.random.default_rng(0)
        self.in_flight = collections.deque([3, 3])

    def share_of_best_speed(self, batches, rate):
        """Take a scheduler step for each batch size. `rate` is the chance that each further draft token is accepted."""
        spent = needed = 0
        for batch in batches:
            self.in_flight.append(self.lengths.choose(batch))
            length = self.in_flight.popleft()
            accepted = np.minimum(self.generator.geometric(1 - rate, (batch, 8)) - 1, length)
            seconds = step_seconds(batch, length)
            measured = seconds * self.generator.normal(1, 0.02) + 1000 * (self.generator.random() < 0.01)
            self.lengths.record(length=length, accepted=accepted, seconds=8 * measured)
            best = max(tokens_per_second(batch, other, rate) for other in LENGTHS)
            spent += seconds
            needed += seconds * tokens_per_second(batch, length, rate) / best
        return needed / spent


@pytest.mark.parametrize("rate", [0, 0.3, 0.6, 0.85])
@pytest.mark.parametrize("batch", [1, 32, 512])
def test_a_steady_batch_decodes_almost_as_fast_as_at_its_best_length(batch, rate):
    assert Engine().share_of_best_speed([batch] * STEPS_BETWEEN_TRIALS, rate) > 0.96


@pytest.mark.parametrize("rate", [0, 0.6])
def test_the_length_follows_a_batch_whose_requests_end(rate):
    batches = np.geomspace(256, 1, 8000).astype(int).tolist()
    assert Engine().share_of_best_speed(batches, rate) > 0.96


def test_drafts_stop_when_none_is_accepted_and_return_when_the_layer_has_learned():
    engine = Engine()
    choices = []
    for rate in (0.85, 0, 0.85):
        engine.share_of_best_speed([8] * (STEPS_BETWEEN_TRIALS + 100), rate)
        choices.append(engine.lengths.choose(8))
    assert choices == [3, 0, 3]


def test_a_batch_that_keeps_changing_its_size_is_not_timed_again_and_again():
    assert Engine().share_of_best_speed([*[3] * 20, *[60] * 20] * 50, rate=0) > 0.96


def test_drafts_that_lost_in_a_large_batch_for_being_short_are_not_timed_in_a_small_one():
    engine = Engine()
    engine.share_of_best_speed([16] * 100, rate=0.95)
    assert engine.share_of_best_speed([1] * 100, rate=0.95) == 1
