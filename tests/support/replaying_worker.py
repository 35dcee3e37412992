"""vLLM's CPU worker, which stands in for a CUDA graph by calling the model again on the same buffers and metadata."""

import types

import triton.language as tl
from vllm import forward_context
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import gumbel

from megatron_rl.engines.vllm.multi_step import MultiStep

# Triton's interpreter has no libdevice.
gumbel.tldevice = types.SimpleNamespace(log1p=lambda x: tl.log(1 + x.to(tl.float64)).to(tl.float32))


class Worker(CPUWorker):
    def execute_model(self, scheduled):
        for request in scheduled.scheduled_new_reqs:
            print(f"STARTS at {request.num_computed_tokens} of {len(request.prompt_token_ids)}", flush=True)
        return super().execute_model(scheduled)

    def compile_or_warm_up_model(self):
        result, model, last = super().compile_or_warm_up_model(), self.model_runner.model, []

        def note(_, arguments, options):
            last[:] = forward_context.get_forward_context(), options

        def replay(*_):
            with forward_context.override_forward_context(last[0]):
                return model(**last[1])

        model.register_forward_pre_hook(note, with_kwargs=True)
        MultiStep._replay, MultiStep.batch_sizes = replay, lambda _: list(range(1, 9))
        return result
