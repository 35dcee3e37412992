"""Context parallelism cuts a batch by token, and a mixer by head. Megatron's cut of each sequence suits no tree."""

import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor


def local_part(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return x if group.size() == 1 else x.chunk(group.size())[group.rank()]


def split_by_head(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """`[tokens / ranks, heads, ...]` -> `[tokens, heads / ranks, ...]`. Too few heads are repeated."""
    ranks = group.size()
    if ranks == 1:
        return x
    if x.shape[1] < ranks:
        x = x.repeat_interleave(ranks // x.shape[1], dim=1)
    return all_to_all(group, x.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1).contiguous())


def split_by_token(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The inverse of `split_by_head`."""
    if group.size() == 1:
        return x
    return all_to_all(group, x.contiguous()).unflatten(0, (group.size(), -1)).transpose(0, 1).flatten(1, 2)
