"""The built-in rewards are `async`, which runs them on the event loop: each takes microseconds there."""

import difflib
import itertools
import logging
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from megatron_rl.rewards.worker import Worker, WorkerDied

MAX_ANSWER_CHARS = 1000
SYMBOLIC_SECONDS = 3
SYMBOLIC_BYTES = 1 << 30

_MARKER = re.compile(r"(?P<box>\\boxed ?\{)|(?P<hashes>####(?!#))|\banswer\*{0,2} ?:", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d+)?|\.\d+)", re.ASCII)
_NUMBER_DRESSING = re.compile(r"\\?\$|\\!|\{(?=,\})|(?<=\{,)\}")
# math-verify reads `18 dollars` as a product of letters. Words that change the value are not units.
_UNIT = re.compile(r"(?<=\d)( (?!(or|pi|hundred|thousand|\w+illion|squared|cubed|factorial)\b)[a-z]{2,}){1,3}$")
_equivalent = Worker("megatron_rl.rewards.symbolic:equivalent")
logger = logging.getLogger(__name__)


async def math_reward(response: str, answer: str) -> float:
    """1 if the response's final answer equals the reference, which may itself be a worked solution."""
    candidate, reference = final_answer(response), final_answer(answer) or _trim(answer)
    if candidate is None:
        return 0.0
    numbers = _plain_number(_UNIT.sub("", candidate)), _plain_number(reference)
    if None not in numbers:
        return float(numbers[0] == numbers[1])
    if candidate == reference:
        return 1.0
    try:
        return float(await _equivalent(reference=reference, candidate=candidate))
    except WorkerDied as death:
        if death.status >= 0:  # Not a limit: the worker is broken, which must not pass for a wrong answer.
            raise
        logger.info("The answer %.60r scores 0: checking it ran past the math reward's limits.", candidate)
        return 0.0


async def format_reward(response: str) -> float:
    return float(final_answer(response) is not None)


async def exact_reward(response: str, answer: str) -> float:
    return float(response.strip() == answer.strip())


async def similarity_reward(response: str, answer: str) -> float:
    """The share of characters that match, which tells a model that starts from nothing when it gets warmer."""
    return difflib.SequenceMatcher(None, response.strip()[:MAX_ANSWER_CHARS], answer.strip()[:MAX_ANSWER_CHARS]).ratio()


async def retool_reward(response: str, answer: str, conversation: list[dict[str, Any]]) -> dict[str, float]:
    """+1 if the last box is right. A wrong answer costs less for each round of tool calls, down to 0.6."""
    _, box, rest = without_reasoning(response).rpartition("\\boxed{")
    boxed = _inside_braces(rest[: MAX_ANSWER_CHARS + 1]) if box else ""
    right = await math_reward(f"\\boxed{{{boxed}}}", answer)
    rounds = sum(a["role"] == "assistant" and b["role"] == "tool" for a, b in itertools.pairwise(conversation))
    return {"score": 1.0 if right else min(-0.6, -1 + 0.1 * rounds), "acc": right}


async def digits_reward(response: str, answer: str) -> dict[str, float]:
    """The share of places that hold the right digit, in the final answer or else the whole reply. 07 is not 7."""
    given = final_answer(response) or without_reasoning(response)[:MAX_ANSWER_CHARS]
    given = re.sub(r"[\s,\[\]]|\\[,; ]", "", given)
    right = sum(a == b for a, b in zip(given, answer, strict=False))
    return {"score": right / max(len(given), len(answer)), "acc": float(given == answer)}


BUILTINS: dict[str, Callable[..., Any]] = {
    "math": math_reward,
    "format": format_reward,
    "exact": exact_reward,
    "similarity": similarity_reward,
    "retool": retool_reward,
    "digits": digits_reward,
}


def without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].partition("<think>")[0]


def final_answer(text: str) -> str | None:
    """What the last `\\boxed{}`, `####` or `Answer:` outside the reasoning gives."""
    text = without_reasoning(text).rstrip()
    for marker in reversed(list(_MARKER.finditer(text))):
        rest = text[marker.end() : marker.end() + MAX_ANSWER_CHARS + 1]
        if marker["box"]:
            return _inside_braces(rest) or None
        line, more, _ = rest.lstrip("*$ \t\r\n").partition("\n")
        if not more and len(rest) > MAX_ANSWER_CHARS:
            return None
        # `####` also starts a Markdown heading, which has text below it and is not a bare number.
        if not (marker["hashes"] and more and _plain_number(_trim(line)) is None):
            return _trim(line) or None
    return None


def _inside_braces(text: str) -> str:
    depth = 1
    for token in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return text[: token.start()].strip()
    return ""


def _trim(line: str) -> str:
    """An answer without the full stop, bold marks and math delimiters around it."""
    line = line.strip().rstrip(".*$ ").lstrip("*$ ")
    return line[2:-2].strip() if line.startswith(("\\(", "\\[")) and line.endswith(("\\)", "\\]")) else line


def _plain_number(text: str) -> Decimal | None:
    text = _NUMBER_DRESSING.sub("", text)
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else None
