# Without a GPU: a small model, one pass per update, and a value head in place of a second model.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 80
train:
  groups: 8
  group_size: 8
val:
  groups: 64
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
  micro_batch_tokens: 2048
  warmup_steps: 2
  decay_share: 0.4
actor:
  lr: 5e-5
  betas: [0.9, 0.99]
  freeze_embeddings: true
critic:
  backbone: shared
  lr: 1e-3
