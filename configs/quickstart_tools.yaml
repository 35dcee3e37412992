# A tiny Qwen3.5 with random weights learns to look a digit up with a tool and to report it. Nothing is downloaded.
# Expect warnings at the start, when it cannot yet stop or call, and at the end, when it has nothing left to learn.
model: {path: "builtin:tiny", dtype: float32}
data: {train: "builtin:lookup", eval: "builtin:lookup"}
env: {name: "examples/lookup.py:lookup", max_turn_tokens: 3}
rewards: []
rollout: {engine: transformers, prompts_per_step: 32, group_size: 16, max_new_tokens: 12}
algorithm: {preset: grpo, entropy_coef: 0.1, step_advantage: per_step}
optimizer: {lr: 2e-3}
train: {steps: 120}
output_dir: runs/quickstart_tools
