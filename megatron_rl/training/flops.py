"""This module counts the operations that training on a prefix tree takes."""

from megatron_rl.planning.costs import active_weights, encoder_flops
from megatron_rl.training.prefixes import Tree
from model_bridges.architecture import Architecture


def flops(model: Architecture, tree: Tree, train_vision: bool = False, *, has_lm_head: bool = True) -> float:
    """Return the operations of a forward and a backward pass over `tree`."""
    sampled_tokens = sum(sample.trajectory.sampled_tokens for sample in tree.samples)
    # A weight takes 2 operations per token in the forward pass, and 4 in the backward pass.
    layers = 6 * tree.tokens * active_weights(model)
    head = 6 * model.vocab * model.hidden * sampled_tokens if has_lm_head else 0

    # Attention has two products for each channel of each pair of a query and an earlier key.
    lengths = [sample.trajectory.tokens for sample in tree.samples]
    pairs = sum(length**2 - shared**2 for length, shared in zip(lengths, tree.shared, strict=True)) / 2
    attention = 12 * pairs * model.attention.heads * model.attention.head_dim * model.mixers.count("*")

    encoder = sum(encoder_flops(model.vision, image.stop - image.start) for image in tree.images) if model.vision else 0
    if train_vision:
        encoder *= 3
    return encoder + layers + head + attention
