"""Read a row as a preference pair: two conversations that differ from some reply on."""

from dataclasses import replace

from megatron_rl.config import DataConfig
from megatron_rl.data.columns import find_columns, ignored_columns
from megatron_rl.data.conversations import MESSAGES_AS_TEXT
from megatron_rl.data.demonstrations import Demonstration, preference_side, read_sft_row
from megatron_rl.data.rows import Row, RowError, as_text, normalize_name

_UNSUPPORTED_COLUMNS = ("rejected_images", "rejected_videos", "rejected_tools")
"""ms-swift's columns for a rejected side with another prompt."""


def read_pair(row: Row, config: DataConfig) -> list[Demonstration]:
    """Return a row's chosen and rejected conversation. Only the replies after their common start carry a loss."""
    columns = _side_columns(row, config)
    rest = {name: value for name, value in row.items() if preference_side(name) is None}
    # With this column, a pair that was made from a line of `generate` would be read as that line's one reply.
    rest.pop("pass_rate", None)
    if "chosen" in columns:
        chosen = _read_side(rest, row, columns["chosen"], config)
    else:
        # ms-swift has the chosen reply at the end of `messages`, or in `response`.
        chosen = read_sft_row(rest, config)
        if chosen.reply_column not in (None, "response", config.answer_key):
            raise RowError(
                f"has no `chosen` column. If `{chosen.reply_column}` is the chosen reply, name it in data.answer_key."
            )
    rejected = _read_side(rest, row, columns["rejected"], config)

    common = _common_messages(chosen, rejected)
    if any(side.messages[common]["role"] != "assistant" for side in (chosen, rejected)):
        raise RowError("has a chosen and a rejected conversation with different prompts. Fix or remove the row.")
    if chosen.messages == rejected.messages:
        chosen.remarks.append("has the same chosen and rejected reply, so it teaches nothing")
    return [_trained_from(side, common) for side in (chosen, rejected)]


def _side_columns(row: Row, config: DataConfig) -> dict[str, str]:
    """Return the row's columns for `chosen` and `rejected`. It always has one for `rejected`."""
    ignored = ignored_columns(config)
    columns: dict[str, str] = {}
    for name in row:
        if normalize_name(name) in ignored:
            continue
        if normalize_name(name) in _UNSUPPORTED_COLUMNS and as_text(row[name]):
            raise RowError(f"has `{name}`, and both replies of a pair must have the same prompt. Remove the row.")
        side = preference_side(name)
        if side in columns:
            raise RowError(f"has both `{columns[side]}` and `{name}`. List one in data.ignore_columns.")
        if side:
            columns[side] = name
    if "rejected" not in columns:
        raise RowError(
            f"has no `rejected` reply: its columns are {', '.join(row)}. A pair needs `chosen` and `rejected`."
        )
    return columns


def _read_side(rest: Row, row: Row, column: str, config: DataConfig) -> Demonstration:
    """Read the row's other columns, `rest`, with the reply or the whole conversation in `column`."""
    value = row[column]
    if not as_text(value):
        raise RowError(f"has nothing in `{column}`. Fix or remove the row.")
    if find_columns(rest, config).prompts:
        side = read_sft_row({**rest, "chosen": value}, config.model_copy(update={"answer_key": "chosen"}))
        return replace(side, reply_column=column)
    if isinstance(value, str) and not MESSAGES_AS_TEXT.match(value):
        raise RowError(
            f"has no prompt, and `{column}` is plain text. Add a `prompt` column, or write both sides as messages."
        )
    return read_sft_row(
        {**rest, "chosen": value}, config.model_copy(update={"prompt_key": "chosen", "answer_key": None})
    )


def _common_messages(chosen: Demonstration, rejected: Demonstration) -> int:
    """Count the messages with which both conversations start. Each keeps at least its last one for itself."""
    count = 0
    for first, second in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
        if first != second:
            break
        count += 1
    return count


def _trained_from(side: Demonstration, start: int) -> Demonstration:
    history = [each | {"loss": False} if each["role"] == "assistant" else each for each in side.messages[:start]]
    return replace(side, messages=history + side.messages[start:])
