"""The loops for RL, supervised fine-tuning and evaluation."""
