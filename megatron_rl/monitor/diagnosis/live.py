"""Log the diagnosis on the console, during a run and at its end."""

import logging
from collections.abc import Sequence

from megatron_rl.monitor.diagnosis.findings import Advice, Finding

_STEPS_BETWEEN_WARNINGS = 50
"""A problem that lasts is reported again after this many steps."""

logger = logging.getLogger(__name__)


class LiveDiagnosis:
    """Logs findings, and remembers their advice. If later steps call for the opposite, it withdraws that advice."""

    def __init__(self) -> None:
        self._warned_at: dict[str, int] = {}
        """The step of each topic's latest warning."""
        self._advised_at: dict[Advice, int] = {}
        """The advice that stands, with the step at which it was last given."""

    def warn(self, step: int, findings: Sequence[Finding]) -> None:
        """Log the findings that call for action now, unless they were logged lately."""
        for finding in findings:
            if finding.is_tentative or not finding.advice:
                continue
            last_warning = self._warned_at.get(finding.topic)
            if last_warning is None or step - last_warning >= _STEPS_BETWEEN_WARNINGS:
                self._warned_at[finding.topic] = step
                level = logging.WARNING if finding.is_problem else logging.INFO
                logger.log(level, "At step %d: %s", step, self.describe(step, finding))

    def conclude(self, step: int, findings: Sequence[Finding]) -> None:
        """Log the problems of a run that has ended, with the likeliest cause first, and then their symptoms."""
        for finding in findings:
            if finding.is_problem or finding.level == "symptom":
                logger.warning("%s: %s", finding.level.capitalize(), self.describe(step, finding))

    def describe(self, step: int, finding: Finding) -> str:
        """Return a finding as one line. Its advice counts as given from now on."""
        sentences = [f"{finding.title}.", finding.text]
        if finding.is_problem and finding.explains & (self._warned_at.keys() - {finding.topic}):
            sentences.append("Fix this before you act on earlier warnings.")
        for earlier, earlier_step in list(self._advised_at.items()):
            if any(map(earlier.contradicts, finding.advice)):
                del self._advised_at[earlier]
                sentences.append(f"This replaces the advice of step {earlier_step}.")
        self._advised_at |= dict.fromkeys(finding.advice, step)
        return " ".join(dict.fromkeys(sentences))
