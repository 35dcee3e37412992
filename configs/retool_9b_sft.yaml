# ReTool, step 1 of 3: teach Qwen3.5-9B to call a Python interpreter. docs/quickstart.md has the three commands.
model: {path: Qwen/Qwen3.5-9B}
data:
  train: JoeYing/ReTool-SFT
  enable_thinking: false
  overlong_prompts: skip
env: {name: tool_use, tools: [code_interpreter]}
sft: {batch_size: 32, max_tokens: 16384}
optimizer: {lr: 1e-5, warmup_steps: 10, schedule: cosine}
parallel: {tp: 4}
train: {epochs: 6}
output_dir: runs/retool_9b_sft
