"""vLLM's CPU worker. The second one fails while the engine starts, and the first waits for it in a collective."""

import time

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def compile_or_warm_up_model(self):
        if self.rank == 1:
            raise RuntimeError("this worker is out of memory")
        # gloo would notice a peer that has ended. NCCL does not.
        time.sleep(3600)
