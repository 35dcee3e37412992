"""Say in plain words what is right or wrong with a run, with the likeliest cause first. See docs/runs.md.

`evidence` measures the run, and `groups` reads its latest samples. `rules` turn that into `findings`, which `ranking`
puts in order and rids of contradictions. The report shows the result, and `live` logs it during a run.
"""

from megatron_rl.monitor.diagnosis.evidence import Evidence
from megatron_rl.monitor.diagnosis.groups import summarize
from megatron_rl.monitor.diagnosis.ranking import diagnose

__all__ = ["Evidence", "diagnose", "summarize"]
