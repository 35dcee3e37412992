"""This module counts the operations that training on a prefix tree takes."""

from megatron_rl.planning.costs import encoder_flops, training_flops
from megatron_rl.training.prefixes import Tree
from model_bridges.architecture import Architecture


def flops(
    model: Architecture, tree: Tree, *, train_vision: bool = False, has_lm_head: bool = True, is_frozen: bool = False
) -> float:
    """Return the operations of a forward and a backward pass over `tree`. With LoRA, the language model `is_frozen`."""
    sampled_tokens = sum(sample.trajectory.sampled_tokens for sample in tree.samples)
    predictions = sampled_tokens if has_lm_head else 0
    lengths = [sample.trajectory.tokens for sample in tree.samples]
    pairs = sum(length**2 - shared**2 for length, shared in zip(lengths, tree.shared, strict=True)) / 2
    language_model = training_flops(
        model, tokens=tree.tokens, predictions=predictions, attended_pairs=pairs, is_frozen=is_frozen
    )

    encoder = sum(encoder_flops(model.vision, image.stop - image.start) for image in tree.images) if model.vision else 0
    if train_vision:
        encoder *= 3
    return encoder + language_model
