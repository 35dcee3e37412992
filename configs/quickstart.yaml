# A tiny Qwen3.5 with random weights learns to name a number's last digit. Nothing is downloaded.
model: {path: "builtin:tiny", dtype: float32}
data: {train: "builtin:last_digit", eval: "builtin:last_digit"}
rewards: [similarity]
rollout: {engine: transformers, prompts_per_step: 32, group_size: 8, max_new_tokens: 24}
algorithm: {preset: grpo, aggregation: seq-mean-token-mean, entropy_coef: 0.02}
optimizer: {lr: 3e-3}
train: {steps: 60}
output_dir: runs/quickstart
