"""This module divides a model's weights into the buckets in which they travel."""

from model_bridges import slices
from model_bridges.mapping import is_experts
from model_bridges.weights import Entry, Weights

BUCKET_BYTES = 1 << 29


def divide(weights: Weights) -> list[list[Entry]]:
    """Pack the weights into buckets. MoE experts go a few at a time; any other tensor goes whole, however large."""
    buckets: list[list[Entry]] = []
    for name in sorted(weights.shapes, key=is_experts):
        dtype, whole = weights.dtype(name), slices.whole(weights.shapes[name])
        for box in slices.cut(whole, BUCKET_BYTES // dtype.itemsize) if is_experts(name) else [whole]:
            last = buckets[-1][-1] if buckets else None
            entry = Entry(name, box, dtype, last.end if last else 0)
            if last and entry.end <= BUCKET_BYTES and is_experts(last.name) == is_experts(name):
                buckets[-1].append(entry)
            else:
                buckets.append([Entry(name, box, dtype, 0)])
    return buckets
