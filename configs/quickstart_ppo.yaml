# The quickstart with PPO: a critic is the baseline, so one response per prompt is enough. Nothing is downloaded.
# The model does not yet know when to stop, so expect one warning about truncated responses at the start.
model: {path: "builtin:tiny", dtype: float32}
data: {train: "builtin:last_digit", eval: "builtin:last_digit"}
rewards: [similarity]
rollout: {engine: transformers, prompts_per_step: 256, group_size: 1, max_new_tokens: 4}
algorithm: {preset: ppo, entropy_coef: 0.1}
critic: {lr: 1e-3, warmup_steps: 5}
optimizer: {lr: 2e-3}
train: {steps: 100}
output_dir: runs/quickstart_ppo
