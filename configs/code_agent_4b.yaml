# Qwen3.5-4B writes a program, sees the first test that fails, and has three tries. docs/quickstart.md has more.
# Bring your own problems: each row has a `prompt` and `tests`, in one of the shapes in docs/rewards.md.
model: {path: Qwen/Qwen3.5-4B}
data:
  train: data/code_train.jsonl
  answer_key: tests
  system_prompt: 'End your response with the whole program in one ```python block.'
  max_prompt_tokens: 8192
env: {name: code_agent, max_turns: 3}
sandbox: {seconds: 10}
rewards: [code]
rollout: {prompts_per_step: 32, group_size: 4, max_new_tokens: 16384, temperature: 0.6}
algorithm:
  clip_high: 0.28
  aggregation: seq-mean-token-mean
  mask_truncated: true
  step_advantage: per_step
  discount: 0.9
optimizer: {lr: 1e-6}
parallel: {tp: 2}
train: {epochs: 1, updates_per_step: 8}
output_dir: runs/code_agent_4b
