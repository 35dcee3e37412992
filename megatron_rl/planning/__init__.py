"""Estimates of arithmetic and memory from a model's shapes, and the layouts that fit."""
