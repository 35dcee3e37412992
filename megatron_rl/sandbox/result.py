"""Running a program ends either in the program's own `Result`, or in `Unavailable`, the sandbox's failure."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Result:
    status: Literal["ok", "error", "timeout", "output_limit"]
    """`error` is any exit status but 0, which includes running out of memory or processes."""
    stdout: str
    stderr: str


class Unavailable(Exception):
    """The program did not get its chance, so nothing is known about it. Another attempt may succeed."""
