"""The records of a diagnosis: what was found, and what to do about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

type Level = Literal["likeliest cause", "problem", "symptom", "good", "note"]
"""Only `ranking` gives two of these. The likeliest cause is the first problem of a run that makes no progress. A
symptom is a problem that an earlier one explains."""
type Quantity = Literal["learning rate", "exploration", "KL loss", "difficulty", "steps", "length"]
"""What advice may ask for more or less of. The entropy bonus and the temperature both count as exploration."""


@dataclass(frozen=True)
class Advice:
    """One sentence that says what to do. It declares what it changes, so that its opposite can be left out."""

    text: str
    raises: Quantity | None = None
    lowers: Quantity | None = None

    def contradicts(self, other: "Advice") -> bool:
        """Return whether one of the two raises what the other lowers."""
        undoes_lowering = self.raises is not None and self.raises == other.lowers
        undoes_raising = self.lowers is not None and self.lowers == other.raises
        return undoes_lowering or undoes_raising


@dataclass(frozen=True)
class Finding:
    """One statement of the diagnosis.

    Attributes:
        topic: A name by which other findings refer to this one. It stays the same from step to step.
        level: How the finding is shown.
        title: The statement, without a full stop.
        observation: The figures that show it. It gives no advice.
        advice: What to do, the best first.
        explains: The topics of the findings that follow from this one. Their problems become symptoms, and their good
            news is left out.
        is_tentative: Whether a healthy run may look like this for a while. The console then waits for the run's end.
    """

    topic: str
    level: Level
    title: str
    observation: str
    advice: tuple[Advice, ...] = ()
    explains: frozenset[str] = frozenset()
    is_tentative: bool = False

    @property
    def is_problem(self) -> bool:
        """Whether something is wrong that no other finding explains."""
        return self.level in ("likeliest cause", "problem")

    @property
    def text(self) -> str:
        """The observation, followed by the advice."""
        return with_advice(self.observation, self.advice)


def with_advice(observation: str, advice: Iterable[Advice]) -> str:
    """Join an observation and its advice into one paragraph."""
    return " ".join([observation, *(each.text for each in advice)])
