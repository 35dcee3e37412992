"""What a run shows and records: the console, the metrics files, wandb and TensorBoard."""

from megatron_rl.monitor.monitor import Monitor

__all__ = ["Monitor"]
