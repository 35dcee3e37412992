"""This package saves, resumes and exports checkpoints. docs/checkpoints.md describes the format."""
