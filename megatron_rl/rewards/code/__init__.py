"""The `code` reward runs a response's program against the row's tests. docs/rewards.md has their shapes."""
