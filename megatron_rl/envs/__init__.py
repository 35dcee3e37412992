"""Tasks into scored trajectories."""
