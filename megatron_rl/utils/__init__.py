"""These small helpers know nothing of training."""
