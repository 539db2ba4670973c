# Add-on for a model with random weights: higher learning rates, and nothing is frozen.
model: {name: tiny}
actor: {lr: 3e-4, freeze_embeddings: false}
warm_start: {lr: 2e-3}
