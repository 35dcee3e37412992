# GRPO on GSM8K for Qwen3.5-122B-A10B, on 64 GPUs of 80 GB.
#   megatron-rl plan configs/gsm8k_122b_a10b.yaml --gpus 64
model: {path: Qwen/Qwen3.5-122B-A10B}
data:
  train: "openai/gsm8k:main:train"
  eval: "openai/gsm8k:main:test"
  system_prompt: 'Work through the problem step by step, then give the final answer in \boxed{}.'
  enable_thinking: false
  max_prompt_tokens: 512
rewards: [math]
rollout: {prompts_per_step: 64, group_size: 8, max_new_tokens: 8192, tp: 8}
algorithm: {preset: grpo, advantage: dr_grpo, clip_high: 0.28, kl_coef: 0.04}
optimizer: {lr: 1e-6}
parallel: {tp: 4, pp: 2, ep: 32}
train: {steps: 100, replay_routes: true}
eval: {every: 25}
output_dir: runs/gsm8k_122b_a10b
