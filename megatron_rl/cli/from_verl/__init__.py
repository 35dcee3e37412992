"""The `from-verl` command turns a verl or rLLM job's flags into a config. See docs/migrating-from-verl.md."""
