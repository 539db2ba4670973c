# With a CUDA GPU. Every other setting keeps its default, which is RAGEN's StarPO-S recipe.
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
update:
  recompute_activations: true
