"""The `doctor` command says what works in this installation, what does not, and the command that mends it."""
