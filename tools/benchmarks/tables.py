"""The manual's tables of measurements, as Markdown. Each has a line for every record of its rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmarks.results import Record, with_fastest_peers
from benchmarks.rows import ROWS
from benchmarks.workload import Figures

type Line = dict[str, str]
"""A table's line, as its cells by their headings."""
type Table = Callable[[Sequence[Record]], Iterable[Line]]

BATCH_FIGURE = "ms a token at batch "
"""The start of the names of a decode row's figures."""
FOUR_LAYERS = ", four layers"
"""The end of the name of a size that is cut to four layers."""
START_PHASES = {
    "Imports": "Importing the libraries",
    "Data": "Reading the data",
    "Weights": "Loading the weights",
    "The trainer's kernels": "Compiling the trainer's kernels",
    "Waiting for the engine": "Waiting for the engine",
    "Total": "first token",
}
"""The figures of the row `start`, by their headings."""
CHECKPOINT_PHASES = {
    "Save": "save",
    "Save in the background": "background_save",
    "Of that, training waits": "background_pause",
    "Resume": "resume",
    "Of that, the check": "resume_check",
    "Export": "export",
}
"""The same for the row `checkpoint`."""


def markdown(lines: Sequence[Line]) -> str:
    """Return a table with the headings of all lines. A line leaves the cells that it lacks empty."""
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    rows = [[line.get(heading, "") for heading in headings] for line in lines]
    head, *body = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def describe_work(record: Record) -> str:
    """Return the model and the amount of work, for a reader who does not know the row."""
    work = record.workload
    model = work.size.partition("/")[2] if work.has_real_weights else f"the {work.size}"
    if model.endswith(FOUR_LAYERS):
        model = f"four layers of {model.removesuffix(FOUR_LAYERS)}"
    if work.lora_rank or "lora" in record.row:
        model += " with LoRA"
    length = f"up to {work.new_tokens:,}" if work.median_tokens else f"{work.new_tokens:,}"
    tokens = f"{work.prompt_tokens:,} + {length} tokens"
    match ROWS[record.row].kind:
        case "passes":
            return f"Forward and backward of {model}, on {work.prompts} x {work.new_tokens + 1:,} tokens"
        case "update" if work.prompts * work.group == 1:
            return f"An update of {model}, on one sample of {work.prompt_tokens + work.new_tokens:,} tokens"
        case "update":
            return f"An update of {model}, on {work.prompts} x {work.group} samples of {tokens}"
        case "dpo":
            return f"A DPO step of {model}, on {work.prompts} pairs of {tokens}"
        case _:
            return f"An RL step of {model}, on {work.prompts} x {work.group} responses of {tokens}"


def peers(records: Sequence[Record]) -> Iterator[Line]:
    """Yield a line for every peer that was timed, with each side's time and memory."""
    for record in _with_peer(records):
        our_gib = record.ours.get("peak_with_engine_gib", record.ours["peak_gib"])
        memory = {"Our GiB": f"{our_gib:.1f}", "Its GiB": f"{record.sides['peers']['peak_gib']:.1f}"}
        yield _row_and_work(record) | _beside_peer(record) | memory


def headlines(records: Sequence[Record]) -> Iterator[Line]:
    """Yield a line for each row that has a peer, with only the fastest one."""
    for record in _with_peer(with_fastest_peers(records)):
        yield {"Work": describe_work(record)} | _beside_peer(record)


def steps(records: Sequence[Record]) -> Iterator[Line]:
    """Yield a line for each side of ours, and a second one where it also took asynchronous steps."""
    for record in _of_kind(records, "steps"):
        for name, figures in _our_sides(record):
            variants = {name: figures}
            if "ahead_seconds" in figures:
                asynchronous = {key.removeprefix("ahead_"): figures[key] for key in figures if key.startswith("ahead_")}
                variants = {f"{name}, on-policy steps": figures, f"{name}, asynchronous steps": asynchronous}
            for variant, its_figures in variants.items():
                yield {"Row": variant, "Work": describe_work(record)} | _step_times(its_figures)


def fits(records: Sequence[Record]) -> Iterator[Line]:
    """Yield each one-GPU recipe's memory, beside the estimate of `plan`, and the times of its last step."""
    for record in _of_kind(records, "fit"):
        memory = {
            "Card, GiB": f"{record.workload.card_gib:g}",
            "Peak GiB": f"{record.ours['peak_gib']:.1f}",
            "Estimated GiB": f"{record.ours['plan_command_gib']:.1f}",
            "Host GiB": f"{record.ours['host_gib']:.0f}",
        }
        yield _row_and_work(record) | memory | _step_times(record.ours)


def decoding(records: Sequence[Record]) -> Iterator[Line]:
    """Yield each side's milliseconds per token, at each number of sequences."""
    for record in _of_kind(records, "decode"):
        batches = record.workload.batches
        for name, figures in _our_sides(record):
            yield {
                "Row": name,
                "Prompt tokens": f"{record.workload.prompt_tokens:,}",
                "Sequences": ", ".join(map(str, batches)),
                "Milliseconds": ", ".join(f"{figures[f'{BATCH_FIGURE}{batch}']:.2f}" for batch in batches),
            }


def passes(records: Sequence[Record]) -> Iterator[Line]:
    """Yield the speed and the memory of each row of forward and backward passes."""
    for record in _of_kind(records, "passes"):
        yield _row_and_work(record) | {
            "Sequences per micro-batch": str(record.workload.batch),
            "Tokens a second": f"{record.ours['tokens_per_second']:,.0f}",
            "MFU": f"{record.ours['mfu']:.0%}",
            "Peak GiB": f"{record.ours['peak_gib']:.1f}",
        }


def updates(records: Sequence[Record]) -> Iterator[Line]:
    """Yield a line for each row that times the trainer alone, and one for the variant that it also times."""
    variants = {"": "", "tenfold_": ", ten times the prompts", "unshared_": ", without prefix sharing"}
    for record in _of_kind(records, "update"):
        for prefix, words in variants.items():
            if f"{prefix}planned_gib" in record.ours:
                yield {
                    "Row": f"`{record.name}`{words}",
                    "Work": "" if prefix else describe_work(record),
                    "Seconds": _seconds(record.ours[f"{prefix}seconds"]),
                    "MFU": f"{record.ours[f'{prefix}mfu']:.0%}",
                    "Peak GiB": f"{record.ours[f'{prefix}peak_gib']:.1f}",
                    "Estimated GiB": f"{record.ours[f'{prefix}planned_gib']:.1f}",
                }


def start(records: Sequence[Record]) -> Iterator[Line]:
    """Yield the seconds of each phase of a start, with empty caches and with filled ones."""
    for record in _of_kind(records, "start"):
        for state, words in (("cold", "Empty"), ("warm", "Filled by an earlier run")):
            line = {"Compile caches": words}
            for heading, phase in START_PHASES.items():
                # A run on a CPU lacks some phases.
                line[heading] = f"{record.ours.get(f'{state}: {phase}', 0):.1f}"
            yield line


def checkpoints(records: Sequence[Record]) -> Iterator[Line]:
    """Yield the seconds of saving, resuming and exporting."""
    for record in records:
        if record.row == "checkpoint":
            times = {heading: f"{record.ours[f'{name}_seconds']:.1f}" for heading, name in CHECKPOINT_PHASES.items()}
            yield {"Checkpoint, GB": f"{record.ours['checkpoint_gb']:.0f}"} | times


TABLES: dict[str, Table] = {
    table.__name__: table for table in (headlines, peers, steps, fits, decoding, passes, updates, start, checkpoints)
}
"""The tables by the names with which a page asks for them."""


def _in_order_of_rows(records: Sequence[Record]) -> list[Record]:
    row_names = list(ROWS)
    return sorted(records, key=lambda record: (row_names.index(record.row), record.name))


def _with_peer(records: Sequence[Record]) -> list[Record]:
    """Return the records that have a peer. Whole steps come before forward and backward passes."""
    with_peer = [record for record in _in_order_of_rows(records) if record.peer]
    return sorted(with_peer, key=lambda record: ROWS[record.row].kind == "passes")


def _of_kind(records: Sequence[Record], kind: str) -> list[Record]:
    """Return the records of one `Row.kind`. Of those with one name, only the one beside the fastest peer is kept."""
    return [record for record in _in_order_of_rows(with_fastest_peers(records)) if ROWS[record.row].kind == kind]


def _our_sides(record: Record) -> Iterator[tuple[str, Figures]]:
    """Yield the label and the figures of each side that is not a peer."""
    for side, figures in record.sides.items():
        if side != "peers":
            yield f"`{record.name}`" if side == "ours" else f"`{record.name}`, {side}", figures


def _row_and_work(record: Record) -> Line:
    return {"Row": f"`{record.name}`", "Work": describe_work(record)}


def _beside_peer(record: Record) -> Line:
    return {
        "Our seconds": _seconds(record.ours["seconds"]),
        "Peer": record.peer_with_version,
        "Its seconds": _seconds(record.sides["peers"]["seconds"]),
        "Our speedup": f"{record.speedup:.2f}",
    }


def _step_times(figures: Figures) -> Line:
    return {
        "Step": _seconds(figures["seconds"]),
        "Sampling": _seconds(figures["time_rollout"]),
        "Update": _seconds(figures["time_train"]),
        "Sync": _seconds(figures["time_sync"]),
        "Update's MFU": f"{figures['mfu']:.0%}",
        "`logprob_gap`": f"{figures['logprob_gap']:.3f}",
    }


def _seconds(value: float) -> str:
    return f"{value:.2f}" if value < 10 else f"{value:.1f}"
