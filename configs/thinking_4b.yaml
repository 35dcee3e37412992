# Qwen3.5-4B with thinking on, on competition problems. Only what follows </think> is scored.
# Eight 80 GB GPUs:  megatron-rl inspect configs/thinking_4b.yaml && launch/one_node.sh configs/thinking_4b.yaml
model: {path: Qwen/Qwen3.5-4B}
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  eval: "Maxwell-Jia/AIME_2024:train"
  system_prompt: 'Give the final answer in \boxed{}.'
  enable_thinking: true
  max_prompt_tokens: 2048
  overlong_prompts: skip
rewards: [math]
# Reasoning that reaches the limit earns nothing, so the limit is long and its last quarter is penalised by degrees.
rollout: {prompts_per_step: 32, group_size: 8, max_new_tokens: 16384}
algorithm: {preset: dapo, overlong_buffer: 4096}
optimizer: {lr: 1e-6}
parallel: {tp: 2}
train: {steps: 200}
# Greedy decoding makes a thinking model repeat itself.
eval: {every: 25, samples: 8, temperature: 0.6, top_p: 0.95}
output_dir: runs/thinking_4b
