"""Samples -> packed batches -> gradients -> new weights."""
