"""Put the findings in order, and keep only the advice that agrees with that of the likelier causes."""

from dataclasses import replace

from megatron_rl.monitor.diagnosis.evidence import Evidence
from megatron_rl.monitor.diagnosis.findings import Advice, Finding
from megatron_rl.monitor.diagnosis.rules import RULES

_LEVEL_ORDER = ("problem", "symptom", "good", "note")


def diagnose(evidence: Evidence) -> list[Finding]:
    """Return the findings about a run: the problems by rank, their symptoms, the good news, and then the notes."""
    findings = [finding for rule in RULES for finding in rule(evidence)]
    findings = _mark_symptoms(findings)
    findings.sort(key=lambda finding: _LEVEL_ORDER.index(finding.level))
    findings = _without_contradictions(findings)
    makes_progress = any(finding.level == "good" for finding in findings)
    if findings and findings[0].level == "problem" and not makes_progress:
        findings[0] = replace(findings[0], level="likeliest cause")
    return findings


def _mark_symptoms(findings: list[Finding]) -> list[Finding]:
    """Turn each problem that an earlier problem explains into a symptom. Other explained findings are left out."""
    kept = []
    causes: dict[str, Finding] = {}  # By the topics that they explain.
    for finding in findings:
        cause = causes.get(finding.topic)
        if cause is None:
            kept.append(finding)
        elif cause.is_problem and finding.is_problem:
            observation = f"{finding.observation} It probably follows from this: {cause.title}."
            kept.append(replace(finding, level="symptom", observation=observation, advice=()))
        else:
            continue
        for topic in finding.explains:
            causes.setdefault(topic, cause or finding)
    return kept


def _without_contradictions(findings: list[Finding]) -> list[Finding]:
    """Leave out the advice that repeats or contradicts that of an earlier finding."""
    kept = []
    given: list[Advice] = []
    for finding in findings:
        new = [advice for advice in finding.advice if advice not in given and not any(map(advice.contradicts, given))]
        given += new
        kept.append(replace(finding, advice=tuple(new)))
    return kept
