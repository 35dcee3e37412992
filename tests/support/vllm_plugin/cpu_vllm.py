"""With this folder on the path, vLLM's official wheel runs on a CPU.

The wheel has the CPU backend's Python and none of its compiled kernels, which `cpu_kernels` supplies in torch.
The scheduler, the models, the weight loaders, the caches and the sampler are vLLM's own.
"""

import torch


def choose():
    return None if torch.cuda.is_available() else "cpu_platform.Platform"
