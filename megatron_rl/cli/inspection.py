"""The `inspect` command, which shows data rows as the model will see them, and scores their reference answers.

A reference answer that does not earn its own reward shows that the data and the rewards do not match.
"""

import asyncio
import itertools
import logging
import re
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from megatron_rl.chat.renderer import Renderer
from megatron_rl.chat.replies import END_THINK
from megatron_rl.chat.showing import TRAINED, shown
from megatron_rl.chat.sizes import estimate_min_tokens
from megatron_rl.config import Config
from megatron_rl.data.rows import RowError, from_text, lookup
from megatron_rl.data.sources import Split
from megatron_rl.loops.pair_dataset import DATASET_TYPES
from megatron_rl.loops.sft_dataset import SFTDataset
from megatron_rl.loops.sft_splits import load_sft_splits
from megatron_rl.records import CORRECTNESS, Trajectory
from megatron_rl.rewards.answers.final import final_answers
from megatron_rl.rollout.collector import Collector, DataSet, Prompt
from megatron_rl.run.collecting import make_collector, make_renderer_without_weights
from megatron_rl.run.command_configs import for_command
from megatron_rl.run.defaults import Command, with_defaults
from megatron_rl.run.starting import without_weights
from megatron_rl.utils.text import listing, printable, shorten
from model_bridges.errors import UserError
from model_bridges.hf.model_config import HFModelConfig

SHOWN_CHARS = 6000
"""The most characters that are shown of one sequence."""
PROGRAM_COLUMNS = ("canonical_solution", "code", "completion", "solution", "solutions")
"""The columns in which data sets of coding tasks keep their reference programs."""
MAX_PROGRAMS = 3
"""The most reference programs that are tried for one row."""
PROSE_WORDS = 8
"""A reference answer with this many lowercase words is prose, and not a mathematical expression."""
MAX_LISTED_ROWS = 5
logger = logging.getLogger(__name__)


class _ScoredRow(NamedTuple):
    prompt: Prompt
    reply: Trajectory | None
    """The row's reference answer as a scored reply, or None if the row has none."""


def inspect(config: Config, *, rows: int, scored_rows: int, command: Command) -> None:
    """Print the first `rows` rows of each data set, and the rewards of the references in its first `scored_rows`.

    For `sft`, `dpo` and `reward-model`, the rows are read as conversations, and nothing is scored.
    """
    config = with_defaults(for_command(config, command), command)
    with without_weights(config.model.path) as folder:
        spec = HFModelConfig.read(folder)
        max_positions = spec.architecture.max_positions
        renderer = make_renderer_without_weights(config, folder, spec)
        splits = _configured_splits(config)
        if not splits:
            raise UserError("There is nothing to inspect. Set data.train.")

        dataset_type = DATASET_TYPES.get(command)
        print(f"{(dataset_type or SFTDataset).marked_tokens} between {TRAINED[0]} and {TRAINED[1]}.")
        if dataset_type:
            for data_sets in load_sft_splits(config, renderer, max_positions, dataset_type).values():
                for conversations in data_sets.values():
                    _show_conversations(conversations, renderer, rows)
        else:
            collector = make_collector(config, renderer, max_positions, splits)
            asyncio.run(_show_data_sets(collector, renderer, rows=rows, scored_rows=scored_rows))


def _configured_splits(config: Config) -> list[Split]:
    """Return the splits for which the config has data."""
    data = config.data
    has_train = data.train or any(data_set.train for data_set in data.mix.values())
    has_eval = data.eval or any(data_set.eval for data_set in data.mix.values())
    splits: list[Split] = []
    if has_train:
        splits.append("train")
    if has_eval or (has_train and data.holdout):
        splits.append("eval")
    return splits


def _print(text: str) -> None:
    """Print text that may come from a data file, and so may hold control characters."""
    print(printable(text))


def _show_conversations(conversations: SFTDataset, renderer: Renderer, rows: int) -> None:
    for index in range(min(rows, len(conversations))):
        origin, by_conversation = conversations.sequences_by_conversation(index)
        for name, sequences in zip(conversations.conversation_names, by_conversation, strict=True):
            _show_sequences(f"{origin}, {name}" if name else origin, sequences, renderer)


def _show_sequences(origin: str, sequences: list[Trajectory], renderer: Renderer) -> None:
    for number, sequence in enumerate(sequences, start=1):
        title = origin if len(sequences) == 1 else f"{origin}, sequence {number} of {len(sequences)}"
        _print(f"\n{title}: {len(sequence.token_ids):,} tokens, {sequence.sampled_tokens:,} of them trained")
        _print(shown(renderer, sequence.token_ids, sequence.loss_mask, SHOWN_CHARS))


async def _show_data_sets(collector: Collector, renderer: Renderer, *, rows: int, scored_rows: int) -> None:
    for split, data_sets in collector.sets.items():
        for data_set in data_sets:
            prompts = collector.prompts(data_set, data_set.tasks)
            if not data_set.environment.rewards:
                for prompt in itertools.islice(prompts, rows):
                    _print(f"\n{_title(prompt)}. There are no `rewards` to try.")
                    _show_prompt(prompt, renderer)
                continue

            scored = []
            for prompt in itertools.islice(prompts, max(rows, scored_rows)):
                scored.append(_ScoredRow(prompt, await _score_reference(prompt, renderer)))
            for row in scored[:rows]:
                _show_scored_row(row, renderer)
            key = f"data.mix.{data_set.name}.{split}" if data_set.name else f"data.{split}"
            _summarize(key, data_set, scored)


def _title(prompt: Prompt) -> str:
    return f"{prompt.task.origin}: a prompt of {len(prompt.tokens):,} tokens"


def _show_prompt(prompt: Prompt, renderer: Renderer) -> None:
    nothing_trained = itertools.repeat(False)
    _print(shown(renderer, prompt.tokens, nothing_trained, SHOWN_CHARS))


def _show_scored_row(row: _ScoredRow, renderer: Renderer) -> None:
    _print(f"\n{_title(row.prompt)}, and its reference as the reply")
    reply = row.reply
    if reply is None:
        _show_prompt(row.prompt, renderer)
        _print("The row has no reference to score.")
        return

    _print(shown(renderer, reply.token_ids, reply.loss_mask, SHOWN_CHARS))
    if reply.scored:
        parts = ", ".join(f"{name} {value:g}" for name, value in reply.reward_parts.items())
        _print(f"Reward {reply.reward:g} ({parts})")
    else:
        _print("No score: a reward returned None")
    for name, note in reply.notes.items():
        _print(f"{name}: {shorten(note, 1000)}")


async def _score_reference(prompt: Prompt, renderer: Renderer) -> Trajectory | None:
    """Return the row's reference as a scored reply, or None if the row has no reference.

    Only the rewards know which format they expect, so each usual format is tried until one earns the reward. If none
    does, the one with the highest reward is returned.
    """
    replies = []
    for text in _reference_replies(prompt):
        reply = _as_trajectory(text, prompt, renderer)
        await prompt.data_set.environment.rewards.score(prompt.task, [reply])
        if _earns_reward(reply):
            return reply
        replies.append(reply)
    return max(replies, key=lambda reply: reply.reward, default=None)


def _as_trajectory(text: str, prompt: Prompt, renderer: Renderer) -> Trajectory:
    """Return the trajectory that a rollout would have if the model replied to `prompt` with `text`."""
    if renderer.opens_reasoning(prompt.tokens):
        text = f"{END_THINK}\n\n{text}"
    reply_tokens = [*renderer.encode(text), *renderer.stop_tokens[-1:]]
    response, reply = renderer.read(prompt.tokens, reply_tokens)
    token_ids = np.array([*prompt.tokens, *reply_tokens], np.int32)
    loss_mask = np.arange(len(token_ids)) >= len(prompt.tokens)
    trajectory = Trajectory(token_ids, loss_mask, prompt=prompt.task.prompt, response=response, reply=reply)
    trajectory.conversation = renderer.recorded([*prompt.task.messages, {"role": "assistant", "content": response}])
    return trajectory


def _reference_replies(prompt: Prompt) -> Iterator[str]:
    """Yield replies that give the row's reference program or answer, in the usual formats."""
    answer = prompt.task.answer
    if prompt.data_set.environment.rewards.reads_tests:
        for program in _reference_programs(prompt):
            _check_length(program, prompt)
            yield program if "```" in program else f"```python\n{program}\n```"
    elif answer is not None:
        _check_length(answer, prompt)
        if not final_answers(answer):
            yield f"\\boxed{{{answer}}}"
        yield from (answer, f"#### {answer}", f"Answer: {answer}", f"<answer>{answer}</answer>")


def _reference_programs(prompt: Prompt) -> list[str]:
    """Return the first few programs in the row. Its column may hold one program, a list, or a list as JSON text."""
    row = dict(prompt.task.columns)
    values = (lookup(row, column) for column in PROGRAM_COLUMNS)
    programs: object = next((value for value in values if value), [])
    if isinstance(programs, str) and programs.startswith('["'):
        try:
            programs = from_text(programs)
        except RowError:
            return []
    if isinstance(programs, list):
        return [str(program) for program in programs[:MAX_PROGRAMS]]
    return [str(programs)]


def _check_length(reference: str, prompt: Prompt) -> None:
    """Refuse a reference that is far longer than any reply, before it is searched or tokenized."""
    limit = prompt.data_set.environment.limits.length
    if estimate_min_tokens([{"role": "assistant", "content": reference}]) > limit:
        raise UserError(
            f"{prompt.task.origin} has a reference of {len(reference):,} characters, far over the {limit:,} tokens "
            "that a prompt and its reply may have. Shorten it, or name another column in data.answer_key."
        )


def _earns_reward(reply: Trajectory) -> bool:
    """Return whether a reply gets the full correctness score, or without such a score, any positive reward."""
    if not reply.scored:
        return False
    for name in CORRECTNESS:
        if name in reply.reward_parts:
            return reply.reward_parts[name] >= 1
    return reply.reward > 0


def _summarize(key: str, data_set: DataSet, scored: list[_ScoredRow]) -> None:
    """Print how many references earn their reward, and warn about the rows that look wrong. `key` names the set."""
    replies = [(row.prompt.task, row.reply) for row in scored if row.reply is not None]
    if not replies:
        _print(f"\n{key}: none of the first {len(scored):,} rows has a reference to score.")
        return

    unrewarded = [task.origin for task, reply in replies if not _earns_reward(reply)]
    mean_reward = fmean(reply.reward for _, reply in replies)
    _print(
        f"\n{key}: {len(replies) - len(unrewarded):,} of {len(replies):,} references earn their reward, of "
        f"{len(data_set.tasks):,} rows. Their mean reward is {mean_reward:g}."
    )
    if unrewarded:
        logger.warning("The reference does not earn its reward in %s.", listing(unrewarded, MAX_LISTED_ROWS))

    prose = [task.origin for task, reply in replies if "math" in reply.reward_parts and _is_prose(task.answer or "")]
    if prose:
        logger.warning(
            "The reference is prose in %s. `math` rewards only a reply that repeats it word for word.",
            listing(prose, MAX_LISTED_ROWS),
        )


def _is_prose(answer: str) -> bool:
    """Return whether a reference answer is running text without a marked final answer."""
    return not final_answers(answer) and len(re.findall(r"\b[a-z]{2,} ", answer)) >= PROSE_WORDS
