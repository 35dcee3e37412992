"""This package packs samples into batches, takes their gradients, and updates the weights."""
