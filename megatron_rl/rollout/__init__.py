"""Rollouts turn tasks into groups of scored trajectories, by sampling or from a recording."""
