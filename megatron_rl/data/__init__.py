"""Read files, hub data sets and built-in sets as RL tasks or SFT conversations.

A data set passes through these modules in order. docs/data.md lists the formats and columns that they accept.

1. `sources` resolves `data.train` or `data.eval` to files, and `readers` reads each of them as a `Table`.
2. `columns` decides which of a row's columns hold the prompt, the answer and so on.
3. `conversations` turns a row into messages, with the help of `messages`, `choices` and `row_media`.
4. `table_scan` checks all rows, and `tasks` serves them for RL. For SFT, `demonstrations` adds the replies.
5. `curriculum` decides the order in which rows are trained on.
"""

from megatron_rl.data.curriculum import draw
from megatron_rl.data.tasks import TaskSet, data_warnings, load_tasks

__all__ = ["TaskSet", "data_warnings", "draw", "load_tasks"]
