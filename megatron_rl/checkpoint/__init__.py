"""Save, resume and export checkpoints. docs/runs.md describes the format.

A checkpoint stores tensors under their Hugging Face names and shapes, so that any parallel layout can read it.

- Saving: `state` collects a trainer's tensors, and `writer` writes them with a `manifest`.
- Resuming: `reader` reads any slice of a saved tensor from each `stored_chunk`, and `state` loads it into a trainer.
- Exporting: `merger` writes a Hugging Face folder, with `adapters` for LoRA and `card` for the model card.
- `folders` makes all of these writes atomic.
"""
