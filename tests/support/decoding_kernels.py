"""The engine's Triton kernels against plain torch. They run on a GPU, or under Triton's interpreter."""

import math
from unittest import mock

import torch
import torch.nn.functional as F

from megatron_rl.engines.vllm import skinny_gemm, verify_kernel

SHAPES_OF_THE_4B = [
    (12288, 2560, False),
    (64, 2560, False),
    (2560, 4096, False),
    (18432, 2560, True),
    (2560, 9216, False),
]


def skinny_error(device, dtype, *, tokens, rows, inputs, swiglu):
    torch.manual_seed(0)
    x = torch.randn(tokens, inputs, device=device).to(dtype)
    weight = (torch.randn(rows, inputs, device=device) / inputs**0.5).to(dtype)
    tiling = skinny_gemm.choose_tiling(tokens, weight, swiglu=swiglu, multiprocessors=132)
    expected = x.double() @ weight.double().T
    if swiglu:
        gate, up = expected.chunk(2, dim=1)
        expected = F.silu(gate) * up
    return float((skinny_gemm.linear(x, weight, tiling, swiglu=swiglu) - expected).norm() / expected.norm())


def verify_error(device, dtype, *, steps, dim=128, window=16):
    """The worst relative error of an output, over decode steps that accept random numbers of their tokens.

    The reference is the delta rule, token by token in float64. Decays range from very slow to very fast. The second
    of three requests only pads the batch, and the ring buffers start out as NaN.
    """
    generator = torch.Generator().manual_seed(0)
    key_heads, heads, ring, slots = 2, 4, window + 1 + 4, [2, 0, 1]

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device)

    a_log, dt_bias = torch.tensor([1e-4, 0.05, 1, 60], device=device).log(), random(heads)
    states = random(3, heads, dim, dim)
    expected_states = states.double()
    rings = [
        torch.full(shape, torch.nan, device=device) for shape in ((3, heads, ring, dim), (3, key_heads, ring, dim))
    ]
    rings.append(torch.full((3, heads, ring), torch.nan, device=device))
    ring_starts, accepted = torch.tensor([[0, 19, 3], [0, 0, 0]], dtype=torch.int32, device=device)
    worst = 0.0
    for _ in range(steps):
        lengths = torch.randint(1, 5, (3,), generator=generator).tolist()
        starts = torch.tensor([0, *lengths], device=device).cumsum(0).int()
        qkv = random(sum(lengths), (2 * key_heads + heads) * dim).to(dtype)
        a, b = random(sum(lengths), 2 * heads).to(dtype).chunk(2, dim=1)
        out = torch.full((sum(lengths), heads, dim), torch.nan, device=device)
        arguments = states, *rings, ring_starts, accepted, torch.tensor(slots, device=device).int(), starts, out
        verify_kernel.verify(qkv, a, b, a_log, dt_bias, *arguments, logical_window=window, scale=dim**-0.5)

        q, k, v = qkv.double().unflatten(1, (-1, dim)).split([key_heads, key_heads, heads], dim=1)
        q, k = (F.normalize(each, dim=2).repeat_interleave(heads // key_heads, dim=1) for each in (q, k))
        decay = (-a_log.exp() * F.softplus(a.double() + dt_bias)).exp()
        for slot, start, length in zip(slots, starts.tolist(), lengths, strict=False):
            if slot == 0:
                assert not out[start : start + length].any()
                continue
            kept = int(torch.randint(1, length + 1, (), generator=generator))
            state = expected_states[slot].clone()
            for token in range(start, start + length):
                state = state * decay[token, :, None, None]
                update = b[token, :, None].double().sigmoid() * (v[token] - torch.einsum("hvk,hk->hv", state, k[token]))
                state = state + update[:, :, None] * k[token, :, None, :]
                expected = torch.einsum("hvk,hk->hv", state, q[token]) * dim**-0.5
                error = float((out[token] - expected).norm() / expected.norm())
                assert math.isfinite(error)
                worst = max(worst, error)
                if token == start + kept - 1:
                    expected_states[slot] = state
            if accepted[slot] + length > window:
                ring_starts[slot] = (ring_starts[slot] + accepted[slot]) % ring
                accepted[slot] = 0
            accepted[slot] += kept
    return worst


def launch_each():
    """Launch the kernels at the 4B's shapes, for a check that they compile."""
    for rows, inputs, swiglu in SHAPES_OF_THE_4B:
        weight = torch.empty(rows, inputs, dtype=torch.bfloat16)
        tiling = skinny_gemm.choose_tiling(16, weight, swiglu=swiglu, multiprocessors=132)
        # Only tensors on a GPU get the dependent launch.
        with mock.patch.object(torch.Tensor, "is_cuda", True):
            skinny_gemm.linear(weight[:16], weight, tiling, swiglu=swiglu, overlaps=rows == 64)
    qkv, gates = torch.empty(4, 8192, dtype=torch.bfloat16), torch.empty(4, 32, dtype=torch.bfloat16)
    buffers = [torch.empty(1, *shape) for shape in ((32, 128, 128), (32, 21, 128), (16, 21, 128), (32, 21))]
    counts = [torch.zeros(size, dtype=torch.int32) for size in (1, 1, 1, 2)]
    verify_kernel.verify(qkv, gates, gates, gates[0], gates[0], *buffers, *counts, qkv, logical_window=16, scale=1.0)
