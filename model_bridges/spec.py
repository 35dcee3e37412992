"""`ModelSpec` says which parts make up a model, and which of them are trained."""

import abc
from dataclasses import dataclass
from typing import Any

from torch import nn

from model_bridges.hf.checkpoint import HFCheckpoint
from model_bridges.hf.lora import Lora

OUTPUT_HEAD = "output"
"""The name of a head that replaces the language-model head. Its `module(hidden, positions)` is an `OutputHead`."""


class HeadSpec(abc.ABC):
    """The weights of a head, which is a module that reads the last pipeline stage's hidden states.

    They are loaded, sharded, saved and exported like the model's other weights. With LoRA they are trained in full.
    """

    name: str
    """The module's key in `Stage.heads`."""
    is_trained: bool = True

    @abc.abstractmethod
    def add_to(self, source: HFCheckpoint) -> HFCheckpoint:
        """Return `source.with_head(...)` for this head, or raise a `UserError` if the model cannot have it."""

    @abc.abstractmethod
    def make_module(self, build: Any) -> nn.Module:
        """Return the module with uninitialised parameters. `build` is the `Build` that every layer is made from."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The parts that a model is built with. By default that is the language model alone, with no adapters."""

    vision: bool = False
    """Whether the model has the vision encoder."""
    train_vision: bool = False
    lora: Lora | None = None
    """The adapters that are trained in place of the language model's weights."""
    heads: tuple[HeadSpec, ...] = ()
    """The heads other than the language-model head."""

    def __post_init__(self) -> None:
        if self.train_vision and not self.vision:
            raise ValueError(f"{self} trains a vision encoder that it does not have.")

    def parts_of(self, source: HFCheckpoint) -> HFCheckpoint:
        """Return `source` with these parts in its weight table, or raise a `UserError` if it cannot have one."""
        source = source.with_parts(vision=self.vision)
        for head in self.heads:
            source = head.add_to(source)
        return source
