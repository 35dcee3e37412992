# A tiny Qwen3.5 with random weights learns to name a number's last digit. Nothing is downloaded.
# It does not yet know when to stop, so expect one warning about truncated responses at the start.
model: {path: "builtin:tiny", dtype: float32}
data: {train: "builtin:last_digit", eval: "builtin:last_digit"}
rewards: [similarity]
rollout: {engine: transformers, prompts_per_step: 32, group_size: 16, max_new_tokens: 4}
algorithm: {preset: grpo, entropy_coef: 0.1}
optimizer: {lr: 2e-3}
train: {steps: 80}
output_dir: runs/quickstart
