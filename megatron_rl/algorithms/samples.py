"""A sample is what advantages make of a trajectory, and what the trainer takes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from megatron_rl.records import Trajectory

type Advantage = float | NDArray[np.float64]
"""One for all of a trajectory's sampled tokens, or one for each."""


@dataclass(frozen=True)
class Sample:
    """A trajectory that is ready to train on."""

    trajectory: Trajectory
    advantage: Advantage
    group: int
    """A mini-batch takes whole groups."""
    data_set: str = ""
    """Its name in `data.mix`, which chooses its teacher."""
    unit: int | None = None
    """Samples of one group that have the same number here stay in one micro-batch, so that a loss can compare them."""
    values: NDArray[np.float64] | None = None
    """`[sampled tokens]`: the critic's values at the start of the step."""
    returns: NDArray[np.float64] | None = None
    """`[sampled tokens]`: the values that the critic should learn."""

    @classmethod
    def of(cls, trajectory: Trajectory, group: int = 0) -> Self:
        """Return a sample for work that reads no advantage, such as SFT or computing log-probs."""
        return cls(trajectory, advantage=0.0, group=group)

    @property
    def token_advantages(self) -> NDArray[np.float64]:
        return np.broadcast_to(self.advantage, self.trajectory.sampled_tokens)
