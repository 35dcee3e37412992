"""With this folder on the path, vLLM's official wheel runs on a CPU.

The wheel has the CPU backend's Python and none of its compiled kernels, which `cpu_kernels` supplies in torch.
The scheduler, the models, the weight loaders, the caches and the sampler are vLLM's own.
"""

import os
from importlib.metadata import version

import torch


def choose():
    if torch.cuda.is_available():
        return None
    if version("vllm").startswith("0.26."):
        return "cpu_platform.Platform"
    # Later versions have only the GPU's model runner, whose kernels Triton's interpreter can run.
    # vLLM takes an empty list of GPUs as leave to use Triton without a driver.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    return "cpu_platform.InterpretedPlatform"
