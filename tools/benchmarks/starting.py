"""From the command to the first sampled token, for the README's recipe: with empty caches, and then with full ones."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.workload import Figures, Setting
from megatron_rl.utils import compile_cache

RECIPE = Path(__file__).parents[2] / "configs" / "gsm8k_2b.yaml"
CACHES = ("XDG_CACHE_HOME", "CUDA_CACHE_PATH", "FLASHINFER_WORKSPACE_BASE")


def first_token(setting: Setting) -> Figures:
    rows = [{"prompt": " ".join(map(str, ids)), "answer": "1"} for ids in setting.workload.prompt_ids(100)]
    (data := setting.folder / "prompts.ndjson").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = [f"model.path={setting.folder}", f"data.train={data}", f"data.eval={data}"]
    # The benchmark's tokenizer has no chat template.
    settings += ["data.system_prompt=null", "data.enable_thinking=null"]
    settings += [f"rollout.vllm={json.dumps(setting.vllm)}", *setting.overrides]
    variables = {name: value for name, value in os.environ.items() if name not in compile_cache.FOLDERS}
    variables |= dict.fromkeys(CACHES, str(setting.folder / "caches"))
    figures: Figures = {}
    for caches in ("cold", "warm"):
        own = _start([*settings, f"output_dir={setting.folder / caches}"], variables)
        figures |= {f"{caches}: {name}": seconds for name, seconds in own.items()}
    return figures


def _start(settings: list[str], variables: dict[str, str]) -> Figures:
    """The seconds of each phase, until the run says that it has tokens."""
    command = [sys.executable, "-m", "megatron_rl", "train", str(RECIPE), *settings]
    figures, silence = {}, 0.0
    start = last = time.perf_counter()
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as run:
        for line in run.stderr or ():
            print(line, end="", file=sys.stderr)
            silence, last = max(silence, time.perf_counter() - last), time.perf_counter()
            if took := re.match(r"(.*) took ([\d.]+) s\.", line):
                figures[took[1]] = float(took[2])
            if line.startswith("The first tokens came"):
                engines = psutil.Process(run.pid).children(recursive=True)
                run.kill()
                psutil.wait_procs(engines, timeout=10)
                return figures | {"longest silence": silence, "first token": last - start}
    raise RuntimeError("the run ended before it sampled")
