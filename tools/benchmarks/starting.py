"""Time the start-up of the README's recipe, from the command to the first sampled token."""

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
CACHE_VARIABLES = ("XDG_CACHE_HOME", "CUDA_CACHE_PATH", "FLASHINFER_WORKSPACE_BASE")


def first_token(setting: Setting) -> Figures:
    """Start the run twice: with empty caches ("cold"), and then with the caches that this has filled ("warm")."""
    rows = [{"prompt": " ".join(map(str, ids)), "answer": "1"} for ids in setting.workload.prompt_ids(steps=100)]
    data = setting.folder / "prompts.ndjson"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    overrides = [
        f"model.path={setting.folder}",
        f"data.train={data}",
        f"data.eval={data}",
        # The benchmark's tokenizer has no chat template.
        "data.system_prompt=null",
        "data.enable_thinking=null",
        f"rollout.max_new_tokens={setting.workload.new_tokens}",
        f"rollout.vllm={json.dumps(setting.vllm)}",
        *setting.overrides,
    ]
    # Point every cache at a new folder.
    environment = {name: value for name, value in os.environ.items() if name not in compile_cache.FOLDERS}
    environment |= dict.fromkeys(CACHE_VARIABLES, str(setting.folder / "caches"))
    figures: Figures = {}
    for cache_state in ("cold", "warm"):
        phases = _time_start([*overrides, f"output_dir={setting.folder / cache_state}"], environment)
        figures |= {f"{cache_state}: {name}": seconds for name, seconds in phases.items()}
    return figures


def _time_start(overrides: list[str], environment: dict[str, str]) -> Figures:
    """Start a run, and kill it when it logs its first tokens.

    Return the seconds of each phase that it logged, of the longest gap between two log lines, and of the whole.
    """
    command = [sys.executable, "-m", "megatron_rl", "train", str(RECIPE), *overrides]
    figures = {}
    longest_silence = 0.0
    start = time.perf_counter()
    last_line_at = start
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as run:
        assert run.stderr is not None
        for line in run.stderr:
            print(line, end="", file=sys.stderr)
            now = time.perf_counter()
            longest_silence = max(longest_silence, now - last_line_at)
            last_line_at = now
            match = re.match(r"(?P<phase>.*) took (?P<seconds>[\d.]+) s\.", line)
            if match:
                figures[match["phase"]] = float(match["seconds"])
            if line.startswith("The first tokens came"):
                engines = psutil.Process(run.pid).children(recursive=True)
                run.kill()
                psutil.wait_procs(engines, timeout=10)
                return figures | {"longest silence": longest_silence, "first token": now - start}
    raise RuntimeError("the run ended before it sampled")
