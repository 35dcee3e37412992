"""Save, resume and export. docs/checkpoints.md describes the format."""
