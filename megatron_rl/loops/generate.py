"""The `generate` command samples the rows of `data.train` into a file that `sft` reads. It has no trainer.

Every rank samples, and rank 0 selects and writes. All functions that take `output` are collective.
"""

import contextlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from megatron_rl.config import Config
from megatron_rl.generation.output_file import OutputFile
from megatron_rl.generation.row_sampler import RowSampler
from megatron_rl.generation.selection import SampledRow, Selection, Selector
from megatron_rl.generation.settings import digest_settings
from megatron_rl.generation.training_rows import TrainingRows
from megatron_rl.rewards.arguments import RewardContext
from megatron_rl.rollout.collector import Collector, LoadedSets, Sampling, load_sets
from megatron_rl.run import lora
from megatron_rl.run.collecting import make_collector, make_renderer
from megatron_rl.run.plugin_files import PluginFiles
from megatron_rl.run.standalone import join_without_trainer, loaded_engines, place_alone
from megatron_rl.run.starting import data_sources, fetch_data, starting_model
from megatron_rl.utils import progress
from model_bridges.errors import UserError
from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.runtime import distributed

_COUNTS = ("samples", "kept", "lines", "kept_truncated", "crashed", "untrained", "malformed_reasoning", "overlong_rows")
_WARNINGS = {
    "rows_left": "%d rows have no samples yet. The same command tries them again.",
    "crashed": "%d samples are left out because their episodes crashed.",
    "malformed_reasoning": (
        "%d samples are left out because their reasoning never ends, or because they reason although thinking is off. "
        "If they were cut off, raise rollout.max_new_tokens."
    ),
    "untrained": "%d samples are left out because all of their replies were sampled with train=False.",
    "kept_truncated": "%d of the kept samples were cut off by a limit, such as rollout.max_new_tokens.",
}
_CRASH_CONSEQUENCE = (
    "An episode that crashes gives no line, and `crashed` counts it. A row whose episodes all crash before a reply is "
    "left for the next run. Later causes are not shown."
)
logger = logging.getLogger(__name__)


async def generate_data(
    config: Config, out: Path, *, samples: int | None, keep: str, pass_rate: str | Sequence[float] | None
) -> dict[str, int]:
    """Sample the rows that `out` still lacks, and return the counts of the whole file. This is collective."""
    samples = config.rollout.group_size if samples is None else samples
    selection = Selection.read(samples=samples, keep=keep, pass_rate=pass_rate)
    out = out.expanduser()
    _check_path(config, out)
    # Nothing is evaluated, so there is no sampling for evaluation to choose or to check.
    no_evaluation = config.eval.model_copy(update={"samples": 1, "temperature": 0.0})
    config = join_without_trainer(config.model_copy(update={"eval": no_evaluation}), "generate")
    output = OutputFile(out)
    with contextlib.ExitStack() as stack:
        with distributed.raise_on_all_ranks():
            if distributed.rank() == 0:
                stack.enter_context(output)
        return await _fill(config, selection, output)


async def _fill(config: Config, selection: Selection, output: OutputFile) -> dict[str, int]:
    """Check the data and the file, and sample the rows that are left."""
    base = starting_model(config)
    with progress.phase("Reading the data"), distributed.raise_on_all_ranks():
        fetch_data(config, ["train", "eval"])
        loaded = load_sets(config.data_sets, ["train", "eval"])
        config = _with_default_rewards(config, selection, loaded)
        collector = _load_prompts(config, base, selection, loaded)
        total = sum(len(data_set.tasks) for data_set in collector.sets["train"])
        rows_in_flight = min(total, max(1, config.rollout.sequences_in_flight // selection.samples))
        placement = place_alone(config, base, collector, sequences=rows_in_flight * selection.samples)
        adapter = lora.adapter_to_sample_with(config, base)
        model = placement.parts_of(adapter.merged_into(base) if adapter else base)
        if distributed.rank() == 0:
            adapter_checksum = adapter.fingerprint() if adapter else None
            data_sets = collector.sets["train"]
            settings = digest_settings(
                config, selection, data_sets, weights=base.fingerprint(), adapter=adapter_checksum
            )
            output.begin(settings, PluginFiles(config).fingerprints)

    start = distributed.broadcast(output.position)
    if start.finished_rows == total:
        logger.info("%s already has all %s rows.", output.path, f"{total:,}")
        return _summarize(output, total)
    if start.finished_rows:
        logger.info("Resuming %s, which has %s of %s rows.", output.path, f"{start.finished_rows:,}", f"{total:,}")
    logger.info(
        "Sampling each row %d times from %s. Engine: %s.", selection.samples, config.model.path, placement.describe()
    )
    rollout = config.rollout
    sampling = Sampling(selection.samples, rollout.temperature, rollout.top_p, rollout.top_k, RewardContext())
    rows = start.rows_left(total)
    async with loaded_engines(config, placement, model) as engines:
        training_rows = TrainingRows(collector, engines.router, sampling, seed=config.seed)
        sampler = RowSampler(training_rows.sample, rows, engines.router, rows_in_flight=rows_in_flight)
        await _write_rows(sampler, selection, output, total)

    summary = _summarize(output, total)
    if sampler.first_failure:
        raise type(sampler.first_failure)(
            f"{sampler.first_failure}\nRows that failed: {sampler.failed_rows:,}. {output.path} has "
            f"{summary['rows']:,} of {total:,} rows, and the same command samples the others."
        )
    return summary


def _check_path(config: Config, out: Path) -> None:
    """Refuse a name under which `sft` would not read the file, and a place where it would become input."""
    if out.suffix not in (".jsonl", ".ndjson"):
        raise UserError(f"--out {out} will hold JSON lines. Give it the suffix .jsonl.")
    for source, split, _ in data_sources(config):
        if out.resolve().is_relative_to(Path(source).expanduser().resolve()):
            raise UserError(f"--out {out} would be read as part of data.{split}, {source}. Name a file elsewhere.")


def _with_default_rewards(config: Config, selection: Selection, loaded: LoadedSets) -> Config:
    """Return `config` without the default reward, if nothing needs one and the rows have no answers for it."""
    if "rewards" in config.model_fields_set or selection.needs_rewards:
        return config
    if any(splits["train"].answer_columns for splits in loaded if "train" in splits):
        return config
    logger.info("`rewards` is not set, and the rows have no answers, so it is empty.")
    return config.model_copy(update={"rewards": []})


def _load_prompts(config: Config, model: HFCheckpoint, selection: Selection, loaded: LoadedSets) -> Collector:
    """Check the data. `loaded` has the held-out set too, so that its rows are left out as they are in training."""
    renderer = make_renderer(config, model)
    collector = make_collector(
        config,
        renderer,
        model.architecture.max_positions,
        ["train", "eval"],
        needs_rewards=selection.needs_rewards,
        with_sft_rows=True,
        crash_consequence=_CRASH_CONSEQUENCE,
        loaded=loaded,
    )
    collector.show_example()
    return collector


async def _write_rows(sampler: RowSampler[SampledRow], selection: Selection, output: OutputFile, total: int) -> None:
    """Append the sampler's rows to the file as they finish, and report the progress."""
    start = output.position
    started_at = time.monotonic()

    def status() -> str:
        position = output.position
        seconds = time.monotonic() - started_at
        text = f"{position.finished_rows:,}/{total:,} rows, {position.counts.get('lines', 0):,} lines"
        text += f", {sampler.tokens / seconds:,.0f} tokens per second"
        new_rows = position.finished_rows - start.finished_rows
        if new_rows:
            minutes_left = (total - position.finished_rows) * seconds / new_rows / 60
            text += f", about {minutes_left:,.1f} min left"
        return text

    try:
        with progress.phase("Generating", detail=status):
            while not sampler.is_done:
                rows = await sampler.poll()
                await distributed.in_thread(_append, rows, selection, output)
    finally:
        sampler.cancel()


def _append(rows: Sequence[SampledRow], selection: Selection, output: OutputFile) -> None:
    """Write the selected samples of the rows that rank 0 has received."""
    with distributed.raise_on_all_ranks():
        if rows:
            before = output.position
            selector = Selector(selection, evidence=before.evidence, counts=before.counts)
            lines = [line for row in rows for line in selector.lines(row)]
            after = before.with_finished(row.number for row in rows)
            output.append(lines, after.model_copy(update={"evidence": selector.evidence, "counts": selector.counts}))


def _summarize(output: OutputFile, total: int) -> dict[str, int]:
    """Log and return what the file holds, and what was left out."""
    position = distributed.broadcast(output.position)
    summary = {"rows": position.finished_rows, "rows_left": total - position.finished_rows}
    summary |= {name: position.counts.get(name, 0) for name in _COUNTS}
    if distributed.rank() == 0:
        logger.info("%s keeps %d of %d samples.", output.path, summary["kept"], summary["samples"])
        for name, warning in _WARNINGS.items():
            if summary[name]:
                logger.warning(warning, summary[name])
        if summary["samples"] and not summary["kept"]:
            logger.warning("No sample was kept. To see the samples and their rewards, use --keep all alone.")
    return summary
