"""This module holds all that differs between CUDA, Ascend and a CPU outside the kernels."""

import functools
import importlib
import importlib.util
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Platform:
    device_type: str
    backend: str
    """For `torch.distributed`."""
    devices_variable: str = "CUDA_VISIBLE_DEVICES"
    has_fused_adamw: bool = True


@functools.cache
def current() -> Platform:
    if torch.cuda.is_available():
        return Platform("cuda", "cpu:gloo,cuda:nccl")
    if importlib.util.find_spec("torch_npu") and importlib.import_module("torch_npu").npu.is_available():
        # From here on, torch_npu answers all calls to `torch.cuda`.
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
        return Platform("npu", "cpu:gloo,npu:hccl", "ASCEND_RT_VISIBLE_DEVICES", has_fused_adamw=False)
    return Platform("cpu", "gloo")
