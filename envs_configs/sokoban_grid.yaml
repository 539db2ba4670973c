# Sokoban read from the grid, by the tiny model: a warm start from the oracle, and then PPO.
defaults: [parts/listed_moves]
model:
  name: tiny
envs:
  sokoban:
    id: ragenv/Sokoban-v0
    max_actions: 10
warm_start:
  source: oracle

profiles:
  tiny:
    steps: 40
    warm_start: {episodes: 8000, batch_episodes: 16, lr: 1e-3, warmup_steps: 20}
    train: {groups: 64, group_size: 8}
    val: {every: 10, baselines: true}
    actor: {lr: 1e-4}
    loss: {entropy: 0.01}
