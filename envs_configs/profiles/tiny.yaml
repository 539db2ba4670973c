# For `--model tiny`, whose weights are random and so must all be learned, and faster.
defaults: [laptop]
model:
  name: tiny
actor:
  lr: 3e-4
  freeze_embeddings: false
warm_start:
  lr: 2e-3
val:
  baselines: false
