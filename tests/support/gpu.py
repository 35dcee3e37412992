"""What the GPU tests share. They need one GPU of 80 GB or more, which ranks share over real NCCL.

GSM8K and a tokenizer with a chat template come from `$ASSETS/gsm8k` and `$ASSETS/tokenizer` if that is set, and
otherwise from the hub.
"""

import os

import pytest
import torch
from benchmarks.models import write_config
from transformers import AutoConfig, AutoModelForImageTextToText

from megatron_rl.run import tiny

ONLY_ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
os.environ.update({"MEGATRON_RL_SHARE_GPUS": "1"} if torch.cuda.is_available() else {})
ASSETS = os.environ.get("ASSETS")
SMALL = {"num_hidden_layers": 4, "vocab_size": 8192}
ONE_CARD = {
    "worker_cls": "support.one_card.Worker",
    "distributed_executor_backend": "mp",
    "disable_custom_all_reduce": True,
}
"""vLLM's arguments for several workers on one GPU."""


def random_model(folder, size="2B", **changes):
    write_config(folder, size, **changes)
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForImageTextToText.from_config(
            AutoConfig.from_pretrained(folder), dtype=torch.bfloat16
        ).save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


def with_tiny_tokenizer(folder, builtin="builtin:tiny"):
    tiny.WRITERS[builtin](donor := folder.with_name("donor"), 0)
    for file in donor.glob("*"):
        if file.name.startswith(("tokenizer", "chat_template")):
            file.rename(folder / file.name)
    return folder
