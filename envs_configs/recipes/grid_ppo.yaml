# PPO with a critic, by which a model with random weights learns to read a grid.
defaults: [parts/micro_ppo]
steps: 400
train: {groups: 48, group_size: 4}
val: {every: 50}
advantage: {estimator: gae, gamma: 0.8, lam: 0.5}
# Learning to read the grid takes about a thousand optimiser steps, so each batch gives eight.
update: {mini_batch_episodes: 24}
loss: {entropy: 0.07}
critic: {hidden: 128, sees_progress: false, policy_weight: 0.03}
