# GRPO on GSM8K for Qwen3.5-35B-A3B with LoRA and router replay, on one H200.
# The run keeps one copy of the weights on the GPU, and the other in host memory.
#   megatron-rl plan configs/one_gpu_35b_a3b_lora.yaml --gpu-memory 139
model: {path: Qwen/Qwen3.5-35B-A3B, lora_rank: 16}
data:
  train: "openai/gsm8k:main:train"
  eval: "openai/gsm8k:main:test"
  system_prompt: 'Work through the problem step by step, then give the final answer in \boxed{}.'
  enable_thinking: false
  max_prompt_tokens: 512
rewards: [math]
rollout: {prompts_per_step: 8, group_size: 8, max_new_tokens: 8192}
algorithm: {preset: grpo, advantage: dr_grpo, clip_high: 0.28, kl_coef: 0.04}
train: {steps: 100, replay_routes: true}
eval: {every: 25, max_prompts: 128}
output_dir: runs/one_gpu_35b_a3b_lora
