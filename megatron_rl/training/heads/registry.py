"""The list of heads. To add one, subclass `OptionalHead` or `AuxiliaryHead` in a new file, and name it here."""

from megatron_rl.training.heads.base import HeadContext, OptionalHead
from megatron_rl.training.heads.mtp import MTPHead
from megatron_rl.training.heads.scalar import ScalarHead

HEADS: list[type[OptionalHead]] = [MTPHead, ScalarHead]


def heads_for_run(context: HeadContext) -> tuple[OptionalHead, ...]:
    """Return the heads that a run's model is built with."""
    candidates = [head_type.for_run(context) for head_type in HEADS]
    return tuple(head for head in candidates if head is not None)
