# SmolLM2 on GSM8K through `generate`, `sft`, `dpo` and `eval --models`. Each command reads only its own keys.
#   python examples/stages.py
model: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
data:
  train: "openai/gsm8k:main:train"
  eval: "openai/gsm8k:main:test"
  system_prompt: 'Solve the problem step by step. End with a line like "Answer: 42".'
  max_prompt_tokens: 512
rewards: [math]
rollout: {prompts_per_step: 128, group_size: 8, max_new_tokens: 256, temperature: 0.8}
sft: {batch_size: 32, max_tokens: 1024}
preference: {batch_size: 32, beta: 0.1}
optimizer: {warmup_steps: 2, schedule: linear}
output_dir: runs/stages_smollm2
