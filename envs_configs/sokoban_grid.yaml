# Sokoban read from the grid, by the tiny model: a warm start from the oracle, and then PPO.
defaults: [parts/listed_moves]
model:
  name: tiny
envs:
  sokoban:
    id: ragenv/Sokoban-v0
    max_actions: 10
    instructions: Sokoban  # A model that starts from nothing cannot read the rules.
warm_start:
  source: oracle

profiles:
  tiny:
    steps: 30
    warm_start: {episodes: 24000, batch_episodes: 20, lr: 1e-3, betas: [0.9, 0.98], warmup_steps: 20}
    train: {groups: 128, group_size: 4}
    filter: {ratio: 0.25}
    val: {every: 10, baselines: true}
    actor: {lr: 1e-4}
    loss: {entropy: 0.01}
