"""Prompts for self-distillation, as in `teacher: {path: self, prompt: "examples/hints.py:with_answer"}`.

Each function returns the messages that the teacher reads in place of the task's.
"""

from typing import Any

from megatron_rl.records import Task

type Message = dict[str, Any]


def with_answer(task: Task) -> list[Message]:
    """Show the teacher the row's reference answer."""
    return _with_hint(task, f"The correct answer is {task.answer}. Reach it by your own reasoning.")


def with_success(task: Task, successes: list[str], feedback: dict[str, str]) -> list[Message] | None:
    """Show the teacher a correct response from the group, and what the rewards said about this one."""
    hints = []
    if successes:
        hints.append(f"This is a correct response:\n{min(successes, key=len)}")
    if feedback:
        hints.append("An earlier attempt got this feedback:\n" + "\n".join(feedback.values()))
    if not hints:
        return None
    return _with_hint(task, "\n\n".join([*hints, "Now answer the question yourself."]))


def _with_hint(task: Task, hint: str) -> list[Message]:
    """Return the task's messages with the hint at the end of the last one, which must be the user's text."""
    *earlier, last = task.messages
    return [*earlier, last | {"content": f"{last['content']}\n\n{hint}"}]
