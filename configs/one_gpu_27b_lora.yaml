# GRPO on GSM8K for Qwen3.5-27B with LoRA and responses of 16,384 tokens, on one 80 GB GPU.
# The run keeps one copy of the weights on the GPU, and the other in host memory.
#   megatron-rl plan configs/one_gpu_27b_lora.yaml --gpu-memory 79
model: {path: Qwen/Qwen3.5-27B, lora_rank: 16}
data:
  train: "openai/gsm8k:main:train"
  eval: "openai/gsm8k:main:test"
  system_prompt: 'Work through the problem step by step, then give the final answer in \boxed{}.'
  enable_thinking: true
  max_prompt_tokens: 512
rewards: [math]
rollout: {prompts_per_step: 4, group_size: 8, max_new_tokens: 16384}
algorithm: {preset: grpo, advantage: dr_grpo, clip_high: 0.28, kl_coef: 0.04}
train: {steps: 100}
eval: {every: 25, max_prompts: 128}
output_dir: runs/one_gpu_27b_lora
