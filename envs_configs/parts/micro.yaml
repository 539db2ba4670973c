# Shared by the recipes that were tuned for the model micro. It goes on top of from_scratch.
model: {name: micro}
val: {groups: 500, baselines: true}
checkpoints: {every: 100}
filter: {ratio: 1}
actor: {lr: 1e-3, betas: [0.9, 0.98], weight_decay: 0.1}
