# Real weights learn GSM8K in a few minutes on one GPU. docs/quickstart.md has the result.
model: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
data:
  train: "openai/gsm8k:main:train"
  eval: "openai/gsm8k:main:test"
  system_prompt: 'Solve the problem step by step. End with a line like "Answer: 42".'
  max_prompt_tokens: 512
rewards: [math]
rollout: {prompts_per_step: 32, group_size: 16, max_new_tokens: 256, temperature: 0.8}
algorithm: {preset: dapo}
optimizer: {lr: 1e-5, warmup_steps: 2, schedule: linear}
train: {steps: 40}
eval: {every: 20}
logging: {rollouts_every: 10}
output_dir: runs/gsm8k_smollm2_360m
