"""`from-verl`: the flags of a verl or rLLM job as a config, with an account of each flag. See docs/verl.md."""
