"""These are the loops for RL, supervised fine-tuning and evaluation."""
