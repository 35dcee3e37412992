"""A vLLM worker that shares the first GPU with the others, as our ranks do."""

import os

from vllm.v1.worker import gpu_worker


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.parallel_config.assigned_physical_gpu_ids = [0] * self.parallel_config.world_size
        os.environ.update(NCCL_HOSTID=f"worker{self.rank}", VLLM_ALLREDUCE_USE_SYMM_MEM="0")
        super().init_device()
