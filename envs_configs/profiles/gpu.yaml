# A machine with a CUDA GPU.
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
