"""This package saves, resumes and exports checkpoints. docs/runs.md describes the format."""
