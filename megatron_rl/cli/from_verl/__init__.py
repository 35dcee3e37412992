"""The `from-verl` command turns a verl or rLLM job's flags into a config, and accounts for each. See docs/verl.md."""
