"""A teacher on servers scores micro-batches as one on the trainer's ranks does."""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from megatron_rl.engines.teacher_servers import TeacherServers
from megatron_rl.training.frozen import Scores
from megatron_rl.training.packing import PackedBatch
from model_bridges.model.sharded import ShardedModel
from model_bridges.runtime import distributed


class ServedTeacher:
    """A `Scorer` that asks a teacher's servers. Of the ranks that share an output head, the first asks for all."""

    def __init__(self, servers: TeacherServers, policy: ShardedModel) -> None:
        self._servers = servers
        self._head_ranks = policy.groups.tp_cp
        self._has_head = policy.stages[-1].post_process
        self._asks_servers = policy.reports_predictions

    def score(self, batches: Sequence[PackedBatch], top_k: int = 0) -> list[Scores]:
        """Return the teacher's scores for each micro-batch, on the last stage. This is collective."""
        scores = []
        if self._has_head:
            scores = [Scores.zeros(len(batch.targets), top_k, distributed.device()) for batch in batches]
        with distributed.raise_on_all_ranks():
            if self._asks_servers:
                self._fill(scores, batches, top_k)
        if self._head_ranks.size() > 1:
            for tensor in itertools.chain(*scores):
                if tensor.numel():
                    dist.broadcast(tensor, group=self._head_ranks, group_src=0)
        return scores

    def _fill(self, scores: Sequence[Scores], batches: Sequence[PackedBatch], top_k: int) -> None:
        """Have the servers score every sample, and copy the trained tokens' results into `scores`."""
        trajectories = [sample.trajectory for batch in batches for sample in batch.samples]
        replies = iter(self._servers.score([(t.token_ids.tolist(), t.images) for t in trajectories], top_k))
        for of_batch, batch in zip(scores, batches, strict=True):
            start = 0
            for sample in batch.samples:
                reply = next(replies)
                stop = start + sample.trajectory.sampled_tokens
                is_trained = sample.trajectory.loss_mask[1:]
                for tensor, values in zip(of_batch, (reply.logprobs, reply.top_ids, reply.top_logprobs), strict=True):
                    if values is not None and tensor.numel():
                        tensor[start:stop] = torch.as_tensor(values[is_trained])
                start = stop
