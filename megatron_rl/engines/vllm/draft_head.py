"""The drafter reads the policy's head once for each draft, so it gets a copy in FP8, which is half as much to read.

The policy still accepts or rejects each draft by its own head.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from megatron_rl.engines.vllm.fp8 import LARGEST

ROWS_AT_ONCE = 16384


class DraftHead:
    def __init__(self, drafter: Any) -> None:
        """Before its graphs are captured. vLLM's logits processor takes this for a layer, and gathers its results."""
        self.quant_method, self._drafter = self, drafter
        self._values = torch.empty_like(drafter.lm_head.weight, dtype=torch.float8_e4m3fn)
        self._unit, self._scale = (self._values.new_ones((), dtype=torch.float32) for _ in range(2))
        drafter.compute_logits = functools.partial(self._logits, drafter.logits_processor)
        self.refresh()

    def refresh(self) -> None:
        """After each sync. One scale serves all rows, since FP8 keeps its precision over 14 powers of two."""
        weight = self._drafter.lm_head.weight.detach()
        least, most = weight.aminmax()
        self._unit.fill_(1)
        self._scale.copy_(torch.maximum(-least, most).float().clamp(min=1e-10) / LARGEST)
        for values, rows in zip(self._values.split(ROWS_AT_ONCE), weight.split(ROWS_AT_ONCE), strict=True):
            values.copy_((rows / self._scale).clamp_(-LARGEST, LARGEST))

    def apply(self, _layer: Any, x: Tensor, bias: None = None) -> Tensor:
        """`x` comes from a norm, and so needs no scale."""
        values = x.clamp(-LARGEST, LARGEST).to(self._values.dtype)
        return torch._scaled_mm(values, self._values.T, self._unit, self._scale, out_dtype=x.dtype)

    def _logits(self, processor: Any, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return processor(self, hidden)
