# GRPO for Qwen3.5-4B on small handwritten digits in a large image, which it may zoom into. docs/quickstart.md has more.
# Two 80 GB GPUs:  launch/one_node.sh configs/digits_zoom_4b.yaml
model: {path: Qwen/Qwen3.5-4B}
data:
  train: "builtin:read_digits"
  eval: "builtin:read_digits"
  digits: {counts: [3, 4, 5, 6], side: 24, canvas: 2048}
  # The canvas is seen at a quarter of its size, where a digit has 6 x 6 pixels.
  max_image_tokens: 256
  enable_thinking: false
  max_prompt_tokens: 1024
env: {name: tool_use, tools: [zoom], max_turns: 4}
rewards: [digits]
rollout: {prompts_per_step: 16, group_size: 8, max_new_tokens: 2048}
algorithm: {preset: grpo, clip_high: 0.28}
optimizer: {lr: 1e-6}
train: {steps: 200}
eval: {every: 25, max_prompts: 256}
output_dir: runs/digits_zoom_4b
