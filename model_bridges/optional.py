"""Keep optional packages that cannot work from breaking the imports of Megatron, transformers and vLLM."""

import importlib
import importlib.util
import logging
import os
import sys
import warnings

logger = logging.getLogger(__name__)

COMPILED = ("causal_conv1d", "flash_attn", "mamba_ssm", "transformer_engine", "apex")


def hide_unusable_packages() -> None:
    """Call before importing those libraries. They import whatever is installed, and expect only `ImportError`."""
    import torch

    # Megatron reports each compiled package that it lacks; the run says which kernels it uses.
    warnings.filterwarnings("ignore", module=r"megatron\.core")
    for noisy in ("megatron.core", "torch.utils.cpp_extension"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    # FLA caches its chunk tables by identity, and a pipeline has several forests in flight.
    os.environ.setdefault("FLA_TENSOR_CACHE_SIZE", "32")
    for name in (*COMPILED, "fla"):
        if name in sys.modules or importlib.util.find_spec(name) is None:
            continue
        if not torch.cuda.is_available():
            # transformers would call their GPU kernels on CPU tensors.
            _hide(name)
        elif name in COMPILED:
            try:
                importlib.import_module(name)
            except Exception as error:
                logger.warning("%s is installed but broken, so it is not used: %s", name, error)
                _hide(name)


def _hide(name: str) -> None:
    sys.modules[name] = None  # type: ignore[assignment]
