"""verl's workers import this module, so that FLA compiles its kernels on all cores in the first step."""

from model_bridges.kernels import patches

patches.tune_in_parallel()
