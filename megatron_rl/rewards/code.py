"""The `code` reward runs a response's program against the row's tests."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any

from megatron_rl.rewards.builtin import without_reasoning
from megatron_rl.sandbox import Result, Sandbox

SHOWN_CHARS = 500
SHAPES = (
    'Give {"inputs": [...], "outputs": [...]}, a list of {"input": ..., "output": ...}, or `assert` statements, '
    "and set data.answer_key to that column."
)
_STOPPED = {"timeout": "The program ran out of time.", "output_limit": "The program printed too much and was stopped."}
# LeetCode's problems put the function into a class.
_CALL = """
_function = globals().get({name!r}) or getattr(Solution(), {name!r})
_value = _function(*{arguments!r})
print("\\n{mark}" + __import__("json").dumps(_value))
"""


@dataclass(frozen=True)
class Case:
    """One test: a program's input and output, a function's arguments and value, or statements that must pass."""

    given: Any = ""
    expected: Any = None
    function: str | None = None
    statements: str | None = None


async def code_reward(response: str, answer: str, sandbox: Sandbox) -> float:
    """1 if the response's last block of code passes all tests in `answer`."""
    return float(await first_failure(last_program(response), read_cases(answer), sandbox) is None)


def last_program(text: str) -> str | None:
    """The last fenced block of Python, or of no stated language, outside the reasoning."""
    found: dict[bool, str] = {}
    for block in without_reasoning(text).split("```")[1:-1:2]:
        language, _, code = block.partition("\n")
        if language.strip().lower() in ("python", "python3", "py", "") and code.strip():
            found[bool(language.strip())] = code.rstrip()
    # A block with no language that follows the program is usually its output.
    return found.get(True) or found.get(False)


def read_cases(answer: str) -> list[Case]:
    try:
        tests = json.loads(answer)
    except ValueError:
        tests = [answer]
    match tests:
        case {"inputs": list(inputs), "outputs": list(outputs)} if len(inputs) == len(outputs):
            cases = [_case(*pair, tests.get("fn_name")) for pair in zip(inputs, outputs, strict=True)]
        case {"input": given, "output": expected}:
            cases = [_case(given, expected, None)]
        case [*items] if all(isinstance(item, dict) and {"input", "output"} <= item.keys() for item in items):
            cases = [_case(item["input"], item["output"], None) for item in items]
        case [*items] if all(isinstance(item, str) and re.search(r"^\s*assert\b", item, re.M) for item in items):
            cases = [Case(statements=item) for item in items]
        case _:
            cases = []
    if not cases:
        raise ValueError(f"{answer!r:.80} holds no test cases. {SHAPES}")
    return cases


async def first_failure(program: str | None, cases: list[Case], sandbox: Sandbox) -> str | None:
    """The first failed test in words for the model, or None. Values are compared here, out of the program's reach."""
    if program is None:
        return "There was no ```python block in your reply."
    for case in cases:
        # Printed after the test, so that a program cannot pass by exiting early.
        mark = secrets.token_hex(8)
        if case.statements:
            result = await sandbox.run(f"{program}\n\n{case.statements}\nprint({mark!r})")
            passed, test, got = mark in result.stdout, f"the test `{_brief(case.statements)}`", ""
        elif case.function:
            result = await sandbox.run(
                program + "\n" + _CALL.format(name=case.function, arguments=case.given, mark=mark)
            )
            got = result.stdout.partition(mark)[2].partition("\n")[0]
            passed = _same_value(got, case.expected)
            test = (
                f"the arguments {_brief(json.dumps(case.given))}, which should give {_brief(json.dumps(case.expected))}"
            )
        else:
            result = await sandbox.run(program, case.given)
            passed, got = _lines(result.stdout) == _lines(case.expected), result.stdout
            test = f"the input\n{_brief(case.given)}\nwhich should give\n{_brief(case.expected)}"
        if result.status != "ok" or not passed:
            return f"It failed on {test}\nIt gave:\n{_brief(got + describe_failure(result))}"
    return None


def shorten(text: str, limit: int) -> str:
    """Cut the middle out of a text over `limit`. Both ends stay, since an error's cause comes last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters cut]\n{text[len(text) - (limit + 1) // 2 :]}"


def _brief(text: str) -> str:
    return shorten(text.strip(), SHOWN_CHARS)


def _case(given: Any, expected: Any, function: str | None) -> Case:
    if function:
        if not isinstance(given, list):
            raise ValueError(f"with `fn_name`, each input must be a list of arguments, and one is {given!r:.80}.")
        return Case(given, expected, function)
    texts = ("\n".join(map(str, value)) if isinstance(value, list) else str(value) for value in (given, expected))
    return Case(next(texts), next(texts))


def _lines(text: str) -> list[list[str]]:
    return [line.split() for line in text.strip().splitlines()]


def _same_value(printed: str, expected: Any) -> bool:
    """Whether the printed JSON is the expected value, which APPS mostly wraps in a list of one."""
    try:
        value = json.loads(printed)
    except (ValueError, RecursionError):
        return False
    return expected in (value, [value])


def describe_failure(result: Result) -> str:
    if result.status == "ok":
        return ""
    return _STOPPED.get(result.status) or result.stderr or "The program ended with an error."
