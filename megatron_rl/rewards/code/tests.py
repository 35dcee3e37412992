"""This module reads a row's tests, in the shapes of the public sets, as a list of cases."""

import base64
import json
import pickletools
import re
import zlib
from dataclasses import dataclass
from typing import Any

from megatron_rl.data.rows import RowError, from_text, lookup
from megatron_rl.records import Task
from megatron_rl.rewards.code.statements import can_fail

SHAPES = (
    'Give {"inputs": [...], "outputs": [...]}, a list of {"input": ..., "output": ...}, or Python with `assert`, '
    "and set data.answer_key to that column."
)
TEST_COLUMNS = (
    ["test"],
    ["tests"],
    ["test_list"],
    ["test_cases"],
    ["input_output"],
    ["public_test_cases", "private_test_cases"],
)
"""Where tests are looked for if the row's answer holds none. The first that is there counts."""
MAX_UNPACKED_BYTES = 1 << 30


@dataclass(frozen=True)
class Case:
    """One test: a program's input and output, a function's arguments and value, or statements that must pass."""

    given: Any = ""
    expected: Any = None
    function: str | None = None
    """With `statements`, what they are to check."""
    statements: str | None = None
    preamble: str = ""
    """Code that the program may build on."""


def read_cases(task: Task) -> list[Case]:
    """A ValueError says why the row has no tests that a wrong program would fail."""
    row = dict(task.columns)
    try:
        columns = next(filter(None, ([v for name in names if (v := lookup(row, name))] for names in TEST_COLUMNS)), [])
        is_solution = task.answer == str(lookup(row, "solution")).strip()
        if task.answer is not None and not (columns and is_solution):
            try:
                return _failable(_cases(task.answer, row))
            except ValueError:
                if not columns:
                    raise
        if not columns:
            raise ValueError(f"the row has none. {SHAPES}")
        return _failable([case for value in columns for case in _cases(value, row)])
    except RowError as error:
        raise ValueError(f"the row {error}") from None


def _failable(cases: list[Case]) -> list[Case]:
    if not cases:
        raise ValueError(f"the row holds no test cases. {SHAPES}")
    if all(not case.statements and not case.function and not case.expected.strip() for case in cases):
        raise ValueError("every expected output is empty, so a program that does nothing passes. Mend the row.")
    return cases


def _cases(tests: Any, row: dict[str, Any]) -> list[Case]:
    match tests := _decoded(tests):
        case {"inputs": list(inputs), "outputs": list(outputs)} if len(inputs) == len(outputs):
            return [_case(*pair, tests.get("fn_name")) for pair in zip(inputs, outputs, strict=True)]
        case {"input": _, "output": _}:
            return [_listed_case(tests, row)]
        case [*items] if all(isinstance(item, dict) and {"input", "output"} <= item.keys() for item in items):
            return [_listed_case(item, row) for item in items]
        case [*items] if all(isinstance(item, str) for item in items):
            return _statement_cases(items, row)
        case str():
            return _statement_cases([tests], row)
    raise ValueError(f"{str(tests)!r:.80} holds no test cases. {SHAPES}")


def _decoded(tests: Any) -> Any:
    if not isinstance(tests, str):
        return tests
    if re.fullmatch(r"eJ[A-Za-z0-9+/]{20,}=*", tests):
        # LiveCodeBench's private tests are JSON in a pickle, of which only the text is read: loading one runs code.
        try:
            pickled = zlib.decompressobj().decompress(base64.b64decode(tests), MAX_UNPACKED_BYTES)
            tests = next(value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str))
        except (zlib.error, StopIteration) as error:
            raise ValueError(f"they look compressed, and cannot be unpacked ({error}).") from None
    try:
        return json.loads(tests)
    except (ValueError, RecursionError):
        return from_text(tests) if re.match(r"""\[\s*['"{]|\{\s*'""", tests) else tests


def _statement_cases(texts: list[str], row: dict[str, Any]) -> list[Case]:
    """A text that checks nothing prepares for those after it."""
    entry_point, prompt, cases = lookup(row, "entry_point"), lookup(row, "prompt"), []
    preamble = prompt if entry_point and isinstance(prompt, str) else ""
    imports = _decoded(lookup(row, "test_imports") or [])
    setup = [*([imports] if isinstance(imports, str) else imports), lookup(row, "test_setup_code") or ""]
    for text in texts:
        if can_fail(source := "\n".join(filter(None, [*setup, text])), bool(entry_point)):
            cases.append(Case(function=entry_point, statements=source, preamble=preamble))
        else:
            setup.append(text)
    if not cases:
        raise ValueError(f"no check in {texts[0]!r:.80} would both run and depend on the program. {SHAPES}")
    return cases


def _listed_case(item: dict[str, Any], row: dict[str, Any]) -> Case:
    function = item.get("fn_name")
    if item.get("testtype") == "functional" and not function:
        started = re.search(r"def (\w+)\(self", lookup(row, "starter_code") or "")
        function = lookup(item, "metadata.func_name") or lookup(row, "metadata.func_name") or (started and started[1])
        if not function:
            raise ValueError("they are `functional`, and neither `metadata.func_name` nor `starter_code` names one.")
    return _case(item["input"], item["output"], function)


def _case(given: Any, expected: Any, function: str | None) -> Case:
    if not function:
        texts = ("\n".join(map(str, value)) if isinstance(value, list) else str(value) for value in (given, expected))
        return Case(next(texts), next(texts))
    if isinstance(given, list):
        return Case(given, expected, function)
    try:  # LiveCodeBench writes each argument as a line of JSON.
        return Case([json.loads(line) for line in given.splitlines() if line.strip()], json.loads(expected), function)
    except (ValueError, TypeError, AttributeError):
        raise ValueError(
            f"with a function, each input must be a list of arguments, and one is {given!r:.80}."
        ) from None
