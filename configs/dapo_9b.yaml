# DAPO without tools for Qwen3.5-9B, with the paper's settings. docs/quickstart.md has more.
# Eight 80 GB GPUs:  launch/one_node.sh configs/dapo_9b.yaml
model: {path: Qwen/Qwen3.5-9B}
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  eval: "Maxwell-Jia/AIME_2024:train"
  # AIME's problems do not say how to answer.
  system_prompt: 'End your response with a line of the form "Answer: ...".'
  enable_thinking: false
  max_prompt_tokens: 2048
  overlong_prompts: skip
# The paper's rewards are -1 and +1. Only their distance matters, against the overlong penalty.
rewards: [{name: math, weight: 2}]
# With rollout.tp=4, an engine's cache holds its 256 sequences at full length. For that, the run offloads the optimizer.
rollout: {prompts_per_step: 512, group_size: 16, max_new_tokens: 20480, tp: 4}
algorithm: {preset: dapo, dynamic_sampling: true, overlong_buffer: 4096, overlong_factor: 1.0}
optimizer: {lr: 1e-6, warmup_steps: 10, weight_decay: 0.1}
parallel: {tp: 4}
train: {steps: 200, updates_per_step: 16}
eval: {every: 10, samples: 32, temperature: 1.0, top_p: 0.7}
checkpoint: {every: 10}
output_dir: runs/dapo_9b
