# GRPO on GSM8K for Qwen3.5-397B-A17B, on 256 GPUs of 141 GB: vLLM's copy fits on the eight of one node.
#   megatron-rl plan configs/gsm8k_397b_a17b.yaml --gpus 256 --gpu-memory 139
model: {path: Qwen/Qwen3.5-397B-A17B}
data:
  train: "openai/gsm8k:main:train"
  eval: "openai/gsm8k:main:test"
  system_prompt: 'Work through the problem step by step, then give the final answer in \boxed{}.'
  enable_thinking: false
  max_prompt_tokens: 512
rewards: [math]
rollout: {prompts_per_step: 128, group_size: 8, max_new_tokens: 8192, tp: 8}
algorithm: {preset: grpo, advantage: dr_grpo, clip_high: 0.28, kl_coef: 0.04}
optimizer: {lr: 1e-6}
parallel: {tp: 4, pp: 2, ep: 32}
train: {steps: 100, replay_routes: true}
eval: {every: 25}
output_dir: runs/gsm8k_397b_a17b
