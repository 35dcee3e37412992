"""The definition of every kernel, in plain torch, for any device.

`fused` implements the same functions with the same signatures, and is tested against these. Sums are taken in float32,
and a result has the dtype of its input unless the docstring says otherwise. `dy` is the gradient of an output.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from model_bridges.architecture import DeltaNetShape
from model_bridges.kernels.levels import by_levels
from model_bridges.prefix_tree import PrefixTreeBatch, Spans

DESCRIPTION = "plain torch"
DELTA_CHUNK = 64
"""The number of tokens that the delta rule processes at a time."""
LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max
LEAST_FP8_ROW = 1e-30
"""A floor on a row's largest value, so that no scale is zero. Gradients are tiny, and a padding token's are zero."""

type Sections = tuple[tuple[int, int, bool], ...]
"""Consecutive groups of a convolution's channels, each as `(heads, head size, whether to L2-normalise each head)`."""


class Sorted(NamedTuple):
    """The tokens' choices of experts, sorted by expert. Each choice is one row, so `rows = tokens * top_k`."""

    order: Tensor
    """`[rows]`: each row's index in the flattened `[tokens, top_k]` choices."""
    rows: Tensor
    """`[tokens, top_k]`: each choice's row. It is the inverse of `order`."""
    tokens: Tensor
    """`[rows]`: each row's token."""
    ends: Tensor
    """`[experts]`, int32: where each expert's rows end."""


# Norms and elementwise operations


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, offset: float, gate: Tensor | None = None, *, sigmoid: bool = False
) -> Tensor:
    """Return `x / sqrt(mean(x^2) + eps) * (weight + offset)`, times `silu(gate)` if there is a gate.

    `x` and `gate` are `[tokens, heads, dim]`, `weight` is `[dim]`, and the mean is over `dim`. A zero-centred norm has
    an offset of 1. It is added in float32, since bf16 would round a small weight away. With `sigmoid`, the gate's
    activation is a sigmoid.
    """
    normed = F.rms_norm(x.float(), x.shape[-1:], weight.float() + offset, eps)
    if gate is None:
        return normed.to(x.dtype)
    activation = torch.sigmoid if sigmoid else F.silu
    return (normed * activation(gate.float())).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """Return the `rms_norm` of `x + residual`, and that sum. All four are `[tokens, 1, hidden]`."""
    total = x + residual
    return rms_norm(total, weight, eps, offset), total


def swiglu(gate_up: Tensor) -> Tensor:
    """Return `silu(gate) * up`, `[..., width]`, where `gate` and `up` are the halves of `[..., 2 * width]`."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def swiglu_gradient(gate_up: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradient of `gate_up`, and `swiglu(gate_up)` recomputed. The latter may overwrite `dy`."""
    leaf = gate_up.detach().requires_grad_()
    with torch.enable_grad():
        y = swiglu(leaf)
    (d_gate_up,) = torch.autograd.grad(y, leaf, dy)
    return d_gate_up, y.detach()


def weighted_swiglu(gate_up: Tensor, shares: Tensor) -> Tensor:
    """Return the `swiglu` of `[rows, 2 * width]`, with each row times its routing weight in `shares` `[rows]`."""
    return (swiglu(gate_up.float()) * shares[:, None]).to(gate_up.dtype)


def weighted_swiglu_gradient(gate_up: Tensor, shares: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of `gate_up` and `shares`, and `weighted_swiglu` recomputed, which may overwrite `dy`."""
    leaves = [gate_up.detach().requires_grad_(), shares.detach().requires_grad_()]
    with torch.enable_grad():
        y = weighted_swiglu(*leaves)
    d_gate_up, d_shares = torch.autograd.grad(y, leaves, dy)
    return d_gate_up, d_shares, y.detach()


def gate(x: Tensor, z: Tensor) -> Tensor:
    """Return `x * sigmoid(z)`, where both are `[tokens, heads, dim]`. This is attention's output gate."""
    return (x.float() * z.float().sigmoid()).to(x.dtype)


# Attention


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding to `[tokens, heads, dim]`. `cos` and `sin` are `[tokens, pairs]`.

    Channel `i` rotates with channel `i + pairs`. The channels from `2 * pairs` on are unchanged.
    """
    pairs = cos.shape[-1]
    first, second, rest = x.float().split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, tree: PrefixTreeBatch) -> Tensor:
    """Return causal attention in which each token sees its segment's ancestors, and its own segment up to itself.

    `q` and the result are `[tokens, heads, dim]`. `k` and `v` are `[tokens, kv_heads, dim]`.
    """
    k = tree.in_context(k)
    v = tree.in_context(v)
    # One `[1, heads, length, dim]` per segment.
    queries = q.transpose(0, 1)[None].split(tree.spans.lengths, dim=2)
    keys = k.transpose(0, 1)[None].split(tree.context.lengths, dim=2)
    values = v.transpose(0, 1)[None].split(tree.context.lengths, dim=2)
    outputs = []
    for query, key, value in zip(queries, keys, values, strict=True):
        query_count = query.shape[2]
        key_count = key.shape[2]
        inherited = key_count - query_count
        if inherited == 0:
            mask = None
        else:
            # `is_causal` would align the first query with the first key. Here the last ones must be aligned.
            mask = torch.ones(query_count, key_count, dtype=torch.bool, device=q.device).tril(inherited)
        outputs.append(F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True))
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)


# Gated DeltaNet


def convolve(x: Tensor, weight: Tensor, tree: PrefixTreeBatch, normalise: bool) -> Tensor:
    """Return the SiLU of a depthwise causal convolution along each token's path in the tree.

    `x` and the result are `[tokens, heads, dim]`. `weight` is `[heads * dim, width]`, and its last column multiplies
    the token itself. With `normalise`, each head of the result is scaled to unit length.
    """
    # A tap of -1 lies before the start of the sequence, and reads this extra row of zeros.
    padded = F.pad(x.float().flatten(1), (0, 0, 0, 1))
    taps = tree.taps.long() % len(padded)
    terms = [padded.index_select(0, tap) * weight[:, -1 - lag].float() for lag, tap in enumerate(taps)]
    y = F.silu(sum(terms[1:], terms[0])).view(x.shape)
    if normalise:
        y = y * (y.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return y.to(x.dtype)


def convolve_sections(x: Tensor, weight: Tensor, tree: PrefixTreeBatch, sections: Sections) -> tuple[Tensor, ...]:
    """Split `x` `[tokens, channels]` into sections (q, k and v), and `convolve` each.

    `weight` is `[channels, width]`. The result has one `[tokens, heads, dim]` per section.
    """
    sizes = [heads * dim for heads, dim, _ in sections]
    outputs = []
    for part, filters, (heads, dim, normalise) in zip(x.split(sizes, 1), weight.split(sizes), sections, strict=True):
        outputs.append(convolve(part.unflatten(1, (heads, dim)), filters, tree, normalise))
    return tuple(outputs)


def delta_gates(raw: Tensor, log_rates: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
    """Return the delta rule's `log_decay`, in float32, and `beta`. Both are `[tokens, heads]`.

    `raw` is `[tokens, 2 * heads]`, the projections `b` and then `a`. `log_rates` and `biases` are `[heads]`, and are
    `A_log` and `dt_bias` in a checkpoint.
    """
    b, a = raw.chunk(2, dim=1)
    log_decay = -log_rates.exp() * F.softplus(a.float() + biases)
    beta = b.sigmoid()
    return log_decay, beta


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, spans: Spans, state: Tensor | None, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """Run the gated delta rule over each span. Return the outputs, and the final states if `keep` is set.

    Each head has a state S `[key_dim, value_dim]`, which every token decays, writes to and reads:

        S = exp(log_decay) * S
        S = S + outer(k, beta * (v - k @ S))
        output = q @ S / sqrt(key_dim)

    `q` and `k` are `[tokens, key_heads, key_dim]`, and each key head serves several value heads.
    `v` and the outputs are `[tokens, heads, value_dim]`. `log_decay` and `beta` are `[tokens, heads]`.
    `state` has the initial states, `[spans, heads, key_dim, value_dim]`, or is None for zeros.
    """
    dtype = v.dtype
    heads = v.shape[1]
    repeats = heads // q.shape[1]
    q = (q.float() * q.shape[-1] ** -0.5).repeat_interleave(repeats, dim=1)
    k = k.repeat_interleave(repeats, dim=1)
    # Padding has no decay and a beta of zero, so it leaves the state as it is.
    padded = [_pad_spans(x, spans) for x in (q, k, v, log_decay[..., None], beta[..., None])]
    if state is None:
        state = q.new_zeros(len(spans.lengths), heads, k.shape[-1], v.shape[-1])
    outputs = []
    chunks = [x.split(DELTA_CHUNK, dim=2) for x in padded]
    for q_chunk, k_chunk, v_chunk, log_decay_chunk, beta_chunk in zip(*chunks, strict=True):
        output, state = _delta_rule_chunk(q_chunk, k_chunk, v_chunk, log_decay_chunk, beta_chunk, state)
        outputs.append(output)
    output = torch.cat(outputs, dim=2).transpose(1, 2)
    is_token = torch.arange(output.shape[1], device=output.device) < spans.offsets.diff()[:, None]
    return output[is_token].to(dtype), state if keep else None


def _pad_spans(x: Tensor, spans: Spans) -> Tensor:
    """Turn `[tokens, heads, dim]` into float32 `[spans, heads, longest span, dim]`, padded with zeros."""
    return pad_sequence(list(x.float().split(spans.lengths)), batch_first=True).transpose(1, 2)


def _delta_rule_chunk(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return one chunk's outputs, and the state after it. The inputs are `[spans, heads, chunk, dim or 1]`."""
    log_decay_since_start = log_decay.cumsum(2)
    # `[chunk, chunk]`: the decay from token j to a later token i. The first `tril` keeps `exp` from overflowing.
    decay_between = (log_decay_since_start - log_decay_since_start.mT).tril().exp().tril()
    # What each token would write if the state were only the decayed one from before the chunk.
    errors = beta * (v - log_decay_since_start.exp() * k @ state)
    # Each write must also correct for the chunk's earlier writes, which is a triangular system.
    writes = torch.linalg.solve_triangular(beta * k @ k.mT * decay_between, errors, upper=False, unitriangular=True)
    # A query reads the old state, and the writes up to its own.
    output = log_decay_since_start.exp() * q @ state + (q @ k.mT * decay_between) @ writes
    total_log_decay = log_decay_since_start[:, :, -1:]
    state = total_log_decay.exp() * state + (k * (total_log_decay - log_decay_since_start).exp()).mT @ writes
    return output, state


def tree_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, tree: PrefixTreeBatch, keep_states: bool = False
) -> Tensor:
    """Return the outputs of `delta_rule` over each segment of the tree, starting from its parent's final state.

    `keep_states` lets a fused kernel save each chunk's state, so that its backward pass need not recompute them.
    """
    return by_levels(delta_rule, (q, k, v, log_decay, beta), tree)


def prepare(tree: PrefixTreeBatch) -> None:
    """Upload the tables that the kernels need for a batch, before its first layer runs. Plain torch needs none."""


def warm_up(shape: DeltaNetShape, ranks: int) -> None:
    """Do the work of the delta rule's first call, such as compiling, ahead of time. Plain torch has none."""


# Matrix products


def accumulate_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a @ b` to the float32 matrix `total` in place, without rounding the product to the inputs' dtype."""
    total.addmm_(a.float(), b.float())


def quantise_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise `[rows, n]` to FP8 (e4m3). Return the values, and the float32 scales `[rows, 1]` that restore `x`."""
    scales = x.abs().amax(1, keepdim=True).float().clamp(min=LEAST_FP8_ROW) / LARGEST_FP8
    values = (x / scales).clamp(-LARGEST_FP8, LARGEST_FP8).to(torch.float8_e4m3fn)
    return values, scales


def fp8_product(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> Tensor:
    """Return `a @ b.T` in bf16, `[m, n]`, where `a` `[m, k]` and `b` `[n, k]` are results of `quantise_rows`."""
    a_values, a_scales = a
    b_values, b_scales = b
    return (a_values.float() @ b_values.float().T * a_scales * b_scales.T).bfloat16()


# Mixture of experts


def route(logits: Tensor, top_k: int, fixed: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their float32 routing weights, both `[tokens, top_k]`.

    `logits` is `[tokens, experts]`, and the weights are a softmax over the chosen experts' logits. For router replay,
    `fixed` `[tokens, top_k]` overrides the choice wherever it is not negative.
    """
    chosen = logits.detach().topk(top_k).indices
    if fixed is not None:
        chosen = torch.where(fixed < 0, chosen, fixed)
    return chosen, logits.gather(1, chosen).softmax(1, dtype=torch.float32)


def sort_by_expert(chosen: Tensor, experts: int) -> Sorted:
    """Sort the choices `[tokens, top_k]` by expert. Each expert's tokens keep their order."""
    top_k = chosen.shape[1]
    sorted_experts, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(sorted_experts, torch.arange(experts, device=chosen.device), right=True, out_int32=True)
    return Sorted(order=order, rows=order.argsort().view_as(chosen), tokens=order // top_k, ends=ends)


def add_gated(base: Tensor, x: Tensor, logit: Tensor) -> Tensor:
    """Return `base + x * sigmoid(logit)`. `base` and `x` are `[tokens, 1, hidden]`, and `logit` is `[tokens, 1, 1]`."""
    return torch.addcmul(base, x, logit.sigmoid())


def sum_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Return `[tokens, width]`: each token's sum of the rows of `x` `[n, width]` listed in `rows` `[tokens, top_k]`.

    It is not differentiable.
    """
    return F.embedding_bag(rows, x.detach(), mode="sum")


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows of `x` `[rows, inputs]` by its matrix, and return `[rows, outputs]`.

    `matrices` is `[experts, inputs, outputs]`. Expert `e` has the rows `ends[e - 1] : ends[e]`.
    """
    groups = _split_by_expert(x, ends)
    return torch.cat([rows @ matrix for rows, matrix in zip(groups, matrices, strict=True)])


def accumulate_grouped(total: Tensor, dy: Tensor, x: Tensor, ends: Tensor) -> None:
    """Add each expert's weight gradient, `dy.T @ x` over its rows, to `total` in place.

    `total` is float32 `[experts, outputs, inputs]`, `dy` is `[rows, outputs]`, and `x` is `[rows, inputs]`.
    """
    groups = zip(total, _split_by_expert(dy, ends), _split_by_expert(x, ends), strict=True)
    for expert_total, expert_dy, expert_x in groups:
        accumulate_product(expert_total, expert_dy.T, expert_x)


def _split_by_expert(x: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return x.tensor_split(ends[:-1].tolist())


# The output head


def softmax_statistics(logits: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the log-sum-exp of `z = scale * logits`, and the mean of `z` under its softmax.

    `logits` is `[rows, vocab]`, and both results are float32 `[rows]`. Their difference is the entropy.
    """
    z = logits.float() * scale
    normaliser = z.logsumexp(-1)
    mean = ((z - normaliser[:, None]).exp() * z).sum(-1)
    return normaliser, mean


def softmax_gradient(
    logits: Tensor,
    scale: float,
    targets: Tensor,
    normaliser: Tensor,
    mean: Tensor,
    d_logprob: Tensor,
    d_entropy: Tensor,
) -> Tensor:
    """Return the gradient of `logits` `[rows, vocab]`, which it may overwrite.

    The other tensors are `[rows]`: the target tokens, the `softmax_statistics` of the whole vocabulary, and the
    gradients of each target's log-prob and each row's entropy. A target may lie outside `logits`, on another rank.
    """
    z = logits.float() * scale
    # With p = softmax(z): d logprob / dz = one_hot(target) - p, and d entropy / dz = p * (mean - z).
    gradient = (z - normaliser[:, None]).exp() * (d_entropy[:, None] * (mean[:, None] - z) - d_logprob[:, None])
    gradient += d_logprob[:, None] * (torch.arange(z.shape[1], device=z.device) == targets[:, None])
    return (gradient * scale).to(logits.dtype)
