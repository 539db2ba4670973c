# The defaults for a machine with a CUDA GPU. Little is set here, because the settings' built-in
# defaults already follow RAGEN's StarPO-S recipe.
model:
  name: Qwen/Qwen2.5-0.5B-Instruct
