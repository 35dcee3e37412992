"""This package shows and records a run: on the console, in the metrics files, and in wandb and TensorBoard."""

from megatron_rl.monitor.monitor import Monitor

__all__ = ["Monitor"]
