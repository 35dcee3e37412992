"""Heads turn the last pipeline stage's hidden states into losses.

A model has one output head, whose predictions go to the run's loss (`lm.py`). That is the language-model head, or one
that replaces it (`scalar.py`). It may have auxiliary heads too, each with a loss of its own (`mtp.py`). `base.py` has
the interfaces, and `registry.py` lists the heads.
"""
