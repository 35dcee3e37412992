# A tiny Qwen3.5 with random weights learns to read the handwritten digits of scikit-learn. Nothing is downloaded.
# Nothing rewards it for stopping after the digit, so expect warnings about truncated responses.
model: {path: "builtin:tiny_vision", dtype: float32, train_vision: true}
data:
  train: "builtin:read_digits"
  eval: "builtin:read_digits"
  # Its tokenizer has no letters.
  digits: {counts: [1], side: 8, question: "?"}
rewards: [digits]
rollout: {engine: transformers, prompts_per_step: 64, group_size: 8, max_new_tokens: 2}
algorithm: {preset: grpo, entropy_coef: 0.2}
optimizer: {lr: 1e-3, warmup_steps: 5, schedule: linear}
train: {steps: 140}
output_dir: runs/quickstart_vision
