"""This package estimates arithmetic and memory from a model's shapes, and finds the layouts that fit."""
