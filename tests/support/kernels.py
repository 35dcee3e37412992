"""Each Triton kernel against its definition in plain torch. As a program it runs under Triton's interpreter; or,
given a GPU's compute capability, compiles them for that."""

import functools
import sys
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from transformers import TopKLogitsWarper, TopPLogitsWarper

from megatron_rl.engines.vllm import sampling_kernel
from model_bridges import checksums, slices
from model_bridges.kernels import attention_gradient, plain
from model_bridges.kernels.weighted_sums import weighted_sums
from model_bridges.prefix_tree import PrefixTreeBatch, Segment
from model_bridges.runtime import distributed
from support import decoding_kernels

SEGMENTS = [Segment(70), Segment(1), Segment(2, 0), Segment(37, 0), Segment(65, 1), Segment(1, 2), Segment(9, 2)]
TOKENS = sum(segment.length for segment in SEGMENTS)


def error(fused, reference, inputs, dtype):
    """The worst relative error of the outputs and of the inputs' gradients. The reference runs in float32."""
    results = []
    for function, own in ((fused, dtype), (reference, torch.float32)):
        torch.manual_seed(0)
        leaves = [x.to(dtype).to(own).detach().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        outputs = [x for x in outputs if x is not None] if isinstance(outputs, tuple) else [outputs]
        loss = sum((x.float() * torch.randn(x.shape, device=x.device)).sum() for x in outputs)
        results.append([*outputs, *(torch.autograd.grad(loss, leaves) if loss.requires_grad else ())])
    return max(float(((a.float() - b).norm() / b.norm()).detach()) for a, b in zip(*results, strict=True))


def cases(kernels):
    """By name: a function of a kernel module and tensors, and those tensors. Slices check the strides."""
    torch.manual_seed(1)
    random = functools.partial(torch.randn, device=distributed.device())
    tree = PrefixTreeBatch(np.zeros(TOKENS), SEGMENTS, conv_width=4)
    angles, targets = random(TOKENS, 12), torch.tensor([0, 4999, -3, 5000, 77], device=distributed.device())
    d_logprob, d_entropy, shares = random(3, 5)

    def head(k, logits):
        statistics = k.softmax_statistics(logits.detach(), 1.3)
        return *statistics, k.softmax_gradient(logits.detach().clone(), 1.3, targets, *statistics, d_logprob, d_entropy)

    def heads(x, start=16):
        return x[:, start : start + 3 * 48].unflatten(1, (3, 48))

    def convolve(kernels, x, weight, *, normalise):
        x = heads(x)
        return kernels.convolve_sections(x.flatten(1), weight, tree, ((*x.shape[1:], normalise),))[0]

    def over_tree(kernels, q, k, v, a, b, keep_states=False):
        q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
        return kernels.tree_delta_rule(q, k, v, -a.float().exp() / 30, b.sigmoid(), tree, keep_states)

    def grouped(k, dy, x):
        total = torch.ones(4, 136, 16, device=x.device)
        k.accumulate_grouped(total, dy.detach(), x.detach(), ends)
        return total

    def products(k, x, matrices, transposed):
        product = k.grouped_product if k is plain else k.grouped.triton_product
        stops = torch.tensor([0, 128, 129, 129, 300], dtype=torch.int32, device=x.device)
        return tuple(product(x.detach(), own.detach(), stops) for own in (matrices, transposed.mT))

    def scaled_rows(k, x):
        """Without the rounding, which the interpreter does in its own way."""
        scales = plain.quantise_rows(x.detach())[1]
        return (x.detach() / scales, scales) if k is plain else k.quantise_rows(x.detach(), torch.float32)

    def routed(k, logits, fixed=None):
        chosen, shares = k.route(logits, 3, fixed)
        return chosen.float(), shares

    def sort(k, _):
        """Some experts get nothing, and the last program is not full."""
        chosen = torch.randint(20, (101, 3), device=ends.device) * 2
        return tuple(x.float() for x in k.sort_by_expert(chosen, 42))

    def into_buffers(k, x, *parameters):
        """As under a trainer, where a kernel may leave autograd out."""
        weight, *others = parameters = [own.detach().requires_grad_() for own in parameters]
        for own in parameters:
            own.main_grad = torch.ones_like(own, dtype=torch.float32)
        outputs = k.rms_norm(heads(x.detach()), weight, 1e-6, 1.0), *k.delta_gates(x.detach()[:, :6], *others)
        sum(y.float().square().sum() for y in outputs).backward()
        return tuple(own.main_grad + (0 if own.grad is None else own.grad) for own in parameters)

    # No two are equal, even in bf16.
    logits = random(21, 40).argsort(1) / 8
    fixed = torch.where(random(21, 1, 1) > 0, random(21, 2, 40).argsort(2)[..., :3], -1).short()[:, 1]
    ends = torch.tensor([70, 70, 71, 90], dtype=torch.int32, device=distributed.device())
    wide = random(TOKENS, 320)
    found = {
        "norm": (lambda k, x, w: k.rms_norm(heads(x)[..., :40], w, 1e-6, 1.0), [wide, random(40)]),
        "gated norm": (lambda k, x, w: k.rms_norm(heads(x), w, 1e-6, 0.0, heads(x, 160)), [wide, random(48)]),
        "sigmoid-gated norm": (
            lambda k, x, w: k.rms_norm(heads(x), w, 1e-6, 0.0, heads(x, 160), sigmoid=True),
            [wide, random(48)],
        ),
        "add and norm": (lambda k, *x: k.add_rms_norm(*x, 1e-6, 1.0), [*random(2, 9, 1, 2560), random(2560)]),
        "swiglu": (lambda k, x: k.swiglu(x.detach()), [random(5, 1, 2 * 1100)]),
        "swiglu gradient": (
            lambda k, x, d: k.swiglu_gradient(x.detach(), d.detach().clone()),
            [random(5, 1, 2200), random(5, 1, 1100)],
        ),
        "weighted swiglu": (
            lambda k, x, d: (
                k.weighted_swiglu(x.detach(), shares),
                *k.weighted_swiglu_gradient(x.detach(), shares, d.detach().clone()),
            ),
            [random(5, 2200), random(5, 1100)],
        ),
        "gate": (lambda k, x: k.gate(heads(x), x[:, :288].unflatten(1, (3, 96))[..., 48:]), [wide]),
        "rotate": (lambda k, x: k.rotate(heads(x), angles.cos(), angles.sin()), [wide]),
        "convolve": (lambda k, x, w: convolve(k, x, w, normalise=False), [wide, random(144, 4)]),
        "convolve and norm": (lambda k, x, w: convolve(k, x, w, normalise=True), [wide, random(144, 4)]),
        "convolve sections": (
            lambda k, x, w: k.convolve_sections(x[:, 16:160], w, tree, ((1, 24, True), (1, 24, True), (2, 48, False))),
            [wide, random(144, 4)],
        ),
        "delta gates": (lambda k, x, *w: k.delta_gates(x[:, 32:38], *w), [6 * wide, *random(2, 3)]),
        "slow decays": (lambda k, x, *w: k.delta_gates(x, *w)[0], [random(TOKENS, 6) - 12, *random(2, 3)]),
        "small gradients": (into_buffers, [wide, random(48), *random(2, 3)]),
        "frozen norm": (lambda k, x: k.rms_norm(heads(x), x.new_ones(48), 1e-6, 0.5), [wide]),
        "route": (routed, [logits]),
        "replayed route": (lambda k, x: routed(k, x, fixed), [logits]),
        "sort by expert": (sort, [logits]),
        "add gated": (lambda k, *x: k.add_gated(*x), [*random(2, 5, 1, 300), random(5, 1, 1)]),
        "grouped gradient": (grouped, [random(90, 136), random(90, 16)]),
        "grouped product": (products, [random(300, 40), random(5, 40, 136), random(5, 24, 40)]),
        "summed rows": (lambda k, x: k.sum_rows(x.detach(), ends.long().view(2, 2)), [random(91, 1100)]),
        "rows' scales": (scaled_rows, [random(3, 5000) * torch.tensor([[1e-9], [0], [1]], device=ends.device)]),
        "columns' scales": (lambda k, x: scaled_rows(k, x.T), [random(130, 140)]),
        "head": (head, [3 * random(5, 5000)]),
    }
    found["tree"] = (over_tree, [*random(2, TOKENS, 1, 32), random(TOKENS, 2, 32), *random(2, TOKENS, 2)])
    found["kept states"] = (functools.partial(over_tree, keep_states=True), found["tree"][1])
    if distributed.device().type == "cuda":
        found["attend"] = (lambda k, *x: k.attend(*x, tree), [random(TOKENS, 8, 256), *random(2, TOKENS, 2, 256)])
    return {name: (functools.partial(f, kernels), functools.partial(f, plain), x) for name, (f, x) in found.items()}


def attention_gradient_error(slots, heads=2, dim=64):
    """With room for the scores of so many slots at a time. The segments end all over a block."""
    torch.manual_seed(0)
    segments = [Segment(300), Segment(7), Segment(260, 0), Segment(1, 0), Segment(128, 1), Segment(65, 2)]
    tree = PrefixTreeBatch(np.zeros(761), segments)
    q, k, v, dy = torch.randn(761, 2 * heads + 2, dim).requires_grad_().split([heads, 1, 1, heads], 1)
    expected = torch.autograd.grad(y := plain.attend(q, k, v, tree), (q, k, v), dy)
    q, k, v, y, dy = (x.detach() for x in (q, tree.in_context(k), tree.in_context(v), y, dy))
    logsumexp = []
    for queries, keys in zip(q.split(tree.spans.lengths), k.split(tree.context.lengths), strict=True):
        unseen = torch.full((len(queries), len(keys)), -torch.inf).triu(len(keys) - len(queries) + 1)
        logsumexp.append((queries.transpose(0, 1) @ keys[:, 0].T / dim**0.5 + unseen).logsumexp(2))
    with mock.patch.object(attention_gradient, "GPU_SCORES", slots * 2 * heads * 128**2):
        found = attention_gradient.gradients(q, k, v, y, torch.cat(logsumexp, 1), dy, tree)
    return max(float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True))


def chi_square_deviations(tokens, logprobs, kinds):
    """How many deviations the counts' chi-square is from its mean, if `kinds` tokens can be drawn."""
    counts, wanted = tokens.bincount(minlength=len(logprobs)), len(tokens) * logprobs.exp()
    chi_square = ((counts - wanted).square() / wanted.clamp(min=1e-9)).sum()
    return abs(float(chi_square) - kinds) / (2 * kinds) ** 0.5


def sampling_errors(rows, vocab, block):
    """How many deviations the counts' chi-square is from its mean, and the largest log-prob error."""
    torch.manual_seed(0)
    np.random.seed(0)
    logits = torch.randn(vocab, device=distributed.device()).bfloat16()
    logits[3] = -torch.inf
    expected = (logits.float() / 1.5).log_softmax(0)
    tokens, logprobs = sampling_kernel.sample(logits.expand(rows, -1), 1.5, block)
    logprob_error = (logprobs - expected[tokens.long()]).abs().max()
    return chi_square_deviations(tokens.flatten(), expected, vocab), float(logprob_error)


def truncated_sampling_errors(rows, width, top_k, top_p):
    """The same for top-k and top-p among `width` tokens, against transformers' filters."""
    torch.manual_seed(0)
    np.random.seed(0)
    logits = torch.randn(1, 4 * width, device=distributed.device())
    filtered = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits / 1.5))
    expected = filtered.log_softmax(1)[0]
    top_logits, top_ids = logits.expand(rows, -1).topk(width)
    ids, logprobs = sampling_kernel.sample_truncated(top_logits, top_ids, 1.5, top_k=top_k, top_p=top_p)
    assert torch.equal(ids[:, 1:], top_ids.int())
    assert torch.equal(logprobs.isinf(), expected[ids.long()].isinf())
    kept = int(expected.isfinite().sum())
    logprob_error = (logprobs - expected[ids.long()])[logprobs.isfinite()].abs().max()
    return chi_square_deviations(ids[:, 0], expected, kept), float(logprob_error)


def wrong_checksums(programs):
    """How many of the kernel's differ from the CPU's, on slices of every rank and stride, in bf16 and float32."""
    torch.manual_seed(0)
    parts = []
    for shape in [(7,), (9, 1500), (6, 1, 4), (3, 5, 8), (2, 3, 2, 4, 4)]:
        box, x = tuple(range(1, size) if size > 1 else range(1) for size in shape), torch.randn(shape)
        parts += [(box, own.to(distributed.device())[slices.slices(box)]) for own in (x, x.bfloat16())]
    parts.append((slices.whole((5, 6)), torch.randn(6, 5, device=distributed.device()).bfloat16().T))
    found = weighted_sums([checksums.as_matrix(*part) for part in parts], programs).tolist()
    expected = checksums.checksums((box, x.cpu()) for box, x in parts)
    return sum(own % checksums.MODULUS != other for own, other in zip(found, expected, strict=True))


def compile_for(capability):
    from benchmarks import dry_gpu

    fused = dry_gpu.install(capability)
    for function, _, inputs in cases(fused).values():
        leaves = [x.bfloat16().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        sum(
            x.float().sum() + leaves[0].sum() for x in (outputs if isinstance(outputs, tuple) else [outputs])
        ).backward()
    wrong_checksums(2)
    sampling_kernel.sample(torch.ones(2, 20_000, dtype=torch.bfloat16), 1.5)
    top_logits, top_ids = torch.ones(2, 300, dtype=torch.bfloat16).topk(264)
    sampling_kernel.sample_truncated(top_logits, top_ids, 1.5, top_k=256, top_p=0.95)
    if capability >= 89:
        fused.quantise_rows(torch.ones(2, 12288, dtype=torch.bfloat16))
    if capability == 80:
        # An Ada or a GeForce has the same instructions, and less shared memory.
        with mock.patch.dict(dry_gpu.SHARED_BYTES, {80: 101_376}):
            x, g, state = torch.ones(1, 64, 2, 128).bfloat16(), torch.ones(1, 64, 2), torch.ones(2, 128, 128).bfloat16()
            given = x, x, g, g.bfloat16(), x[..., :64], x, state, x, x, state
            fused.chunked_tree.chunk_gradient.gradients(*given, torch.tensor([0, 64]).int(), torch.zeros(1, 2).int())
            tables = torch.tensor([0, 64]).int(), torch.tensor([0, 1])
            fused.chunked_tree.state_gradient.carry_back(x, x, x, g, x, state, x, *tables, None, None, 64)
    if capability == 90:
        tree, (q, k) = PrefixTreeBatch(np.zeros(TOKENS), SEGMENTS), torch.ones(2, TOKENS, 2, 256).bfloat16()
        attention_gradient.gradients(q, k, k, q, torch.ones(2, TOKENS), q, tree)
        decoding_kernels.launch_each()
    print("\n".join(f"{name}={count}" for name, count in dry_gpu.launches.items()))


if __name__ == "__main__" and sys.argv[1:]:
    compile_for(int(sys.argv[1]))
elif __name__ == "__main__":
    from model_bridges.kernels import fused, patches

    patches.fix_settings()
    # The interpreter counts its loops in Python's integers, on which FLA calls a tensor's methods.
    fused.chunked_tree.chunk_delta_h.range = lambda *ends: (tl.full([], index, tl.int32) for index in range(*ends))
    for name, case in cases(fused).items():
        print(f"{name}={error(*case, torch.float32)}")
    deviations, logprob_error = sampling_errors(rows=500, vocab=20, block=8)
    print(f"deviations={deviations}\nsampled log-prob={logprob_error}")
    for top_k, top_p in ((9, 0.8), (1, 0.8), (12, 1.0)):
        deviations, logprob_error = truncated_sampling_errors(rows=200, width=12, top_k=top_k, top_p=top_p)
        assert deviations < 3
        print(f"log-prob with a top-k of {top_k}={logprob_error}")
    print(f"attention's gradients={max(attention_gradient_error(slots) for slots in (1, 9, 1000))}")
    print(f"verifying drafts={decoding_kernels.verify_error('cpu', torch.float32, steps=14, dim=64)}")
    for rows, inputs, swiglu in ((32, 1024, False), (4160, 256, False), (128, 128, True)):
        found = decoding_kernels.skinny_error("cpu", torch.float32, tokens=5, rows=rows, inputs=inputs, swiglu=swiglu)
        print(f"skinny GEMM of {rows} rows={found}")
    print(f"checksums={wrong_checksums(programs=3)}")
