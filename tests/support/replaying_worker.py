"""vLLM's CPU worker with our model runner. In place of a CUDA graph, it calls the model again on the same buffers."""

from vllm import forward_context
from vllm.v1.worker.cpu.model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker

from megatron_rl.engines.vllm.model_runner import RolloutModelRunner


class ReplayingRunner(RolloutModelRunner, CPUModelRunner):
    MULTI_STEP_BACKENDS = ("CPU_ATTN",)

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        self.model.register_forward_hook(self._remember_call, with_kwargs=True)

    def initialize_kv_cache(self, *args, **kwargs):
        super().initialize_kv_cache(*args, **kwargs)
        for group in self._attention_groups:
            # `cpu_kernels.attend` reads the lengths from the runner's own buffer.
            group.get_metadata_builder().supports_draft_decode_metadata_update = True
            group.get_metadata_builder().update_draft_decode_metadata = lambda _: None

    def _max_graph_batch(self, _query_length):
        return 8

    def _remember_call(self, _model, _args, kwargs, hidden_states):
        self._last_call = forward_context.get_forward_context(), kwargs, hidden_states

    def _replay_graph(self):
        context, kwargs, hidden_states = self._last_call
        with forward_context.override_forward_context(context):
            hidden_states.copy_(self.model.forward(**kwargs))


class Worker(CPUWorker):
    runner_class = ReplayingRunner

    def init_device(self):
        super().init_device()
        self.model_runner = self.runner_class(self.vllm_config, self.device)

    def execute_model(self, scheduled):
        for request in scheduled.scheduled_new_reqs:
            print(f"STARTS at {request.num_computed_tokens} of {len(request.prompt_token_ids)}", flush=True)
        if scheduled.preempted_req_ids:
            print("PREEMPTS", flush=True)
        return super().execute_model(scheduled)


class RunnerWithUntestedBackend(ReplayingRunner):
    MULTI_STEP_BACKENDS = RolloutModelRunner.MULTI_STEP_BACKENDS


class WorkerWithUntestedBackend(Worker):
    runner_class = RunnerWithUntestedBackend
