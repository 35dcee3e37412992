# A tiny Qwen3.5 with random weights learns Nim by playing against itself. Nothing is downloaded.
# The evaluation's accuracy is the share of games that it wins against a random opponent.
# Expect a warning about truncated responses at the start, when the model cannot yet name a move.
model: {path: "builtin:tiny", dtype: float32}
data: {train: "builtin:seeds", eval: "builtin:seeds"}
env: {name: "examples/nim.py:nim", max_turns: 9}
rewards: []
rollout: {engine: transformers, prompts_per_step: 8, group_size: 16, max_new_tokens: 4}
algorithm: {preset: grpo, entropy_coef: 0.03}
optimizer: {lr: 2e-3}
train: {steps: 30}
eval: {every: 10}
output_dir: runs/quickstart_self_play
