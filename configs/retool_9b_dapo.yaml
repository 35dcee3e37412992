# ReTool, step 3 of 3: DAPO with a Python interpreter, from the merged model of retool_9b_sft.yaml.
# Eight 80 GB GPUs:  launch/one_node.sh configs/retool_9b_dapo.yaml
model: {path: runs/retool_9b_merged}
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  eval: "Maxwell-Jia/AIME_2024:train"
  # The reward reads a box, while these prompts ask for a line that starts with `Answer:`.
  system_prompt: 'Put the final answer in \boxed{}.'
  enable_thinking: false
  max_prompt_tokens: 2048
  overlong_prompts: skip
env: {name: tool_use, tools: [code_interpreter], max_turns: 8}
sandbox: {seconds: 30, memory_mb: 1024}
rewards: [retool]
# With rollout.tp=4, an engine's cache holds its 256 sequences at full length. For that, the run offloads the optimizer.
rollout: {prompts_per_step: 512, group_size: 16, max_new_tokens: 16384, tp: 4}
algorithm: {preset: dapo}
optimizer: {lr: 1e-6}
parallel: {tp: 4}
train: {steps: 150, updates_per_step: 8}
eval: {every: 10, samples: 32, temperature: 1.0, top_p: 0.7}
checkpoint: {every: 10}
output_dir: runs/retool_9b_dapo
