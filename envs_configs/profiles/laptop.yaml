# The defaults for a machine without a GPU. To save time and memory, the model is small, it writes no
# reasoning, and each step makes one optimiser update on the whole batch.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 80
train:
  groups: 8
  group_size: 8
val:
  groups: 64
  every: 40
checkpoints:
  every: 40
context:
  think: false
  max_reply_tokens: 32
reward:
  normalization: asym_clip
filter:
  ratio: 0.5
update:
  mini_batch_episodes: null
actor:
  lr: 5e-5
  betas: [0.9, 0.99]
  freeze_embeddings: true
  warmup_steps: 2
  decay_share: 0.4
critic:
  # The critic is a small value head on the policy's hidden states, so no second model is loaded.
  backbone: shared
  lr: 1e-3
  warmup_steps: 2
  decay_share: 0.4
warm_start:
  lr: 2e-4
  warmup_steps: 5
