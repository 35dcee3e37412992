"""The `teacher` and `reference` sections: the frozen models that score the policy's tokens."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from megatron_rl.config.section import Section, ServerAddress

SELF = "self"
"""The `teacher.path` that stands for the policy."""


class TeacherConfig(Section):
    """The teacher model for on-policy distillation. `algorithm.teacher_coef` turns distillation on."""

    path: str | None = Field(default=None, min_length=1)
    """The teacher, in any form that `model.path` takes. It must have the same tokenizer as the policy. `self` is
    the policy itself, for self-distillation."""
    prompt: str | None = None
    """A function, as `file.py:name` or `module:name`, that returns the messages which the teacher reads in place of a
    task's. It can add a hint, such as a solution. If unset, the teacher reads the policy's prompt."""
    frozen: bool = False
    """For `path: self`, teach with the weights that the run started from, and not with the current ones."""
    engine: Literal["trainer", "remote"] = "trainer"
    """Where the teacher runs. `trainer` shards it over the trainer's ranks. `remote` uses the servers that `megatron-rl
    serve --teacher` runs."""
    offload: bool = False
    """For `engine: trainer`, keep the teacher in host memory between its forward passes."""
    tp: PositiveInt = 1
    """For `engine: remote`, vLLM's tensor-parallel size on the teacher's servers."""
    vllm: dict[str, Any] = Field(default={})
    """For `engine: remote`, more arguments for vLLM's `EngineArgs` on the teacher's servers."""
    servers: list[ServerAddress] = Field(default=[])
    """For `engine: remote`, the teacher's servers, each as `host:port`. If empty, the run uses those that `megatron-rl
    serve --teacher` has registered in `output_dir`."""

    @property
    def is_self(self) -> bool:
        """Whether the teacher is the policy or its starting weights, and so no model of its own."""
        return self.path == SELF

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        """Accept `teacher: PATH` as short for `teacher: {path: PATH}`."""
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if self.engine == "trainer" and (self.servers or self.tp > 1 or self.vllm):
            raise ValueError("`servers`, `tp` and `vllm` are for a teacher with engine=remote")
        if self.engine == "remote" and self.offload:
            raise ValueError("`offload` is for a teacher with engine=trainer")
        return self

    @model_validator(mode="after")
    def _check_self_distillation(self) -> Self:
        if self.prompt is not None and ":" not in self.prompt:
            raise ValueError(f"`prompt` should name a function, as file.py:name (got {self.prompt!r:.60})")
        if self.prompt and not self.path:
            raise ValueError("`prompt` needs a teacher to read it: set `path` to self, or to a model")
        if self.frozen and not self.is_self:
            raise ValueError("`frozen` is for path=self; any other teacher is always frozen")
        if self.is_self and not self.prompt:
            raise ValueError("with path=self, set `prompt`: under its own prompt, the policy has nothing to teach")
        if self.is_self and (self.engine == "remote" or self.offload):
            raise ValueError(
                "path=self takes neither `engine` nor `offload`; train.offload_reference offloads the starting weights"
            )
        return self


class ReferenceConfig(Section):
    """The reference model of the KL loss. `algorithm.kl_coef` turns that loss on."""

    path: str | None = Field(default=None, min_length=1)
    """The reference model, in any form that `model.path` takes. It must have the same tokenizer as the policy. If
    unset, it is `model.path`."""


def teacher_key(name: str) -> str:
    """Return the config section of the teacher that `Config.teachers` has under `name`."""
    return f"data.mix.{name}.teacher" if name else "teacher"
