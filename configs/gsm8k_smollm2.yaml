# Real weights and real data on a CPU. SmolLM2-135M is too small to solve GSM8K, so it learns a format.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data:
  train: "openai/gsm8k:main:train"
  eval: "openai/gsm8k:main:test"
  system_prompt: Start your reply with the number.
  max_prompt_tokens: 512
rewards: ["configs/number_first.py:number_first"]
rollout: {prompts_per_step: 4, group_size: 8, max_new_tokens: 12}
optimizer: {lr: 2e-5}
train: {steps: 8}
eval: {every: 0, max_prompts: 64, temperature: 1.0}
output_dir: runs/gsm8k_smollm2
