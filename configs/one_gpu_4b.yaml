# Qwen3.5-4B with only the three keys that a config needs, on one 80 GB GPU. All weights are trained.
# The run keeps the optimizer in host memory.
#   megatron-rl plan configs/one_gpu_4b.yaml --gpu-memory 79
model: {path: Qwen/Qwen3.5-4B}
data: {train: "openai/gsm8k:main:train"}
output_dir: runs/one_gpu_4b
