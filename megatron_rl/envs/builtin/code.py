"""The `code_interpreter` tool and the `code_agent` environment, which run the model's Python in the sandbox."""

import ast
import re
import warnings

from megatron_rl.envs.episode import Episode
from megatron_rl.records import Message, Task, media_parts
from megatron_rl.rewards.code.cases import read_cases
from megatron_rl.rewards.code.code_blocks import last_program
from megatron_rl.rewards.code.grading import describe_failure, first_failure
from megatron_rl.sandbox import Sandbox


# A tool's docstring is its description in the model's prompt.
async def code_interpreter(code: str, sandbox: Sandbox) -> str:
    """Run a Python program and return what it prints. Nothing is kept from one call to the next.

    Args:
        code: The program.
    """
    if code.lstrip().startswith("```"):
        code = last_program(code) or code
    result = await sandbox.run(_print_last_expression(code))
    return (result.stdout + describe_failure(result)).rstrip()


async def code_agent(episode: Episode, sandbox: Sandbox) -> None:
    """Ask for a program until one passes the row's tests.

    Each retry is a new context, with the task, the last program and the first test that it failed.
    """
    cases = read_cases(episode.task)
    while True:
        await episode.generate()
        program = last_program(episode.final_answer)
        if not episode.turns_left:
            return  # The `code` reward tests the last program.
        failure = await first_failure(program, cases, sandbox)
        if failure is None:
            return
        last_attempt = f"Your last program was:\n```python\n{program}\n```\n" if program else ""
        episode.restart(_with_feedback(episode.task, f"\n\n{last_attempt}{failure}\nWrite the whole program again."))


def _with_feedback(task: Task, feedback: str) -> list[Message]:
    """Return the task's messages with `feedback` at the end of the last one, which keeps its images and videos."""
    *earlier, last = task.messages
    if media_parts([last]):
        return [*earlier, last | {"content": [*last["content"], {"type": "text", "text": feedback}]}]
    return [*earlier, {"role": "user", "content": task.prompt + feedback}]


def _print_last_expression(code: str) -> str:
    """Make a program print the value of a bare expression at its end, as a notebook does. Models often rely on that."""
    try:
        with warnings.catch_warnings(action="ignore"):
            last = ast.parse(code).body[-1]
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        return code
    starts_its_line = last.col_offset == 0
    if not isinstance(last, ast.Expr) or not starts_its_line:
        return code
    lines = re.split(r"\r\n|\r|\n", code)
    lines[last.lineno - 1] = f"_ = {lines[last.lineno - 1]}"
    return "\n".join([*lines, "if _ is not None: print(_)"])
