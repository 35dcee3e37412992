"""The `verify` command: our model under a layout against transformers' in one piece."""
