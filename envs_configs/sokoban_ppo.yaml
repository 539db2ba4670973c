# Sokoban read from the grid, with no oracle and no imitation: PPO with a critic.
defaults: [parts/listed_moves, parts/grid_from_scratch]

profiles:
  tiny:
    steps: 400
    train: {groups: 48, group_size: 4}
    val: {every: 50}
    context: {prompt_ending: open}  # The move follows the grid at once, which saves five tokens.
    reward: {placement: per_turn, normalization: identity}
    advantage: {estimator: gae, gamma: 0.8, lam: 0.5}
    # Learning to read the grid takes about a thousand optimiser steps, so each batch gives eight.
    update: {mini_batch_episodes: 24}
    loss: {entropy: 0.07, value_clip: 100}
    actor: {lr: 1e-3}
    critic: {hidden: 128, sees_progress: false, policy_weight: 0.03, lr: 2e-3}
