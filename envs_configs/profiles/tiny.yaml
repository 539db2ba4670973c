# The defaults for `--model tiny`. That model starts from random weights, so this changes the laptop
# profile to train the embeddings too, and to use higher learning rates.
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
