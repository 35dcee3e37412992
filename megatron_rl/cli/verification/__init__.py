"""The `verify` command compares our model, under a parallel layout, with transformers' unsharded one."""
