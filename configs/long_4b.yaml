# Qwen3.5-4B with prompts of 8,192 tokens and responses of 16,384, on eight 80 GB GPUs. Bring your own problems.
#   megatron-rl plan configs/long_4b.yaml --gpus 8
model: {path: Qwen/Qwen3.5-4B}
data: {train: train.jsonl, max_prompt_tokens: 8192}
rewards: [math]
rollout: {prompts_per_step: 32, group_size: 8, max_new_tokens: 16384}
algorithm: {preset: dapo, overlong_buffer: 4096}
parallel: {tp: 4}
# This is more than `auto` ever takes, so that two responses share the computation of their prompt.
train: {steps: 100, max_tokens_per_microbatch: 49152}
output_dir: runs/long_4b
