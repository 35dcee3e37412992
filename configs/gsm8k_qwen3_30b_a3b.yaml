# GRPO on GSM8K for Qwen3-30B-A3B, on 16 GPUs of 80 GB.
#   megatron-rl plan configs/gsm8k_qwen3_30b_a3b.yaml --gpus 16
model: {path: Qwen/Qwen3-30B-A3B}
data:
  train: "openai/gsm8k:main:train"
  eval: "openai/gsm8k:main:test"
  system_prompt: 'Work through the problem step by step, then give the final answer in \boxed{}.'
  enable_thinking: false
  max_prompt_tokens: 512
rewards: [math]
rollout: {prompts_per_step: 32, group_size: 8, max_new_tokens: 8192, tp: 4}
algorithm: {preset: grpo, advantage: dr_grpo, clip_high: 0.28, kl_coef: 0.04}
optimizer: {lr: 1e-6}
parallel: {tp: 4, ep: 16}
train: {steps: 100, replay_routes: true}
eval: {every: 25}
output_dir: runs/gsm8k_qwen3_30b_a3b
