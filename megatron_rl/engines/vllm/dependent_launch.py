"""Gives vLLM's small Triton kernels Hopper's programmatic dependent launch (PDL).

A decode step of a small batch is a chain of kernels that each take a few microseconds. Normally the GPU launches a
kernel only once the one before it has ended. With PDL it launches the kernel earlier, and the kernel itself waits.
"""

import ast
import functools

from triton import JITFunction

PROLOGUE = """
tl.extra.cuda.gdc_wait()
tl.extra.cuda.gdc_launch_dependents()
"""
"""Wait until the previous kernel has ended and its writes are visible. Then let the next kernel be launched."""


def enable(kernel: JITFunction) -> JITFunction:
    """Change a kernel so that it begins with `PROLOGUE` and is launched with PDL, and return it.

    The kernel touches no memory before it has waited, so its results stay the same. It must not have run yet.
    """
    tree = kernel.parse()
    tree.body[0].body[:0] = ast.parse(PROLOGUE).body
    kernel._unsafe_update_src(ast.unparse(tree))
    kernel.run = functools.partial(kernel.run, launch_pdl=True)
    return kernel
