# Shared by the presets in which a model with random weights learns listed moves by PPO with a critic.
model:
  name: micro

profiles:
  tiny:
    val: {groups: 500, baselines: true}
    checkpoints: {every: 100}
    context: {prompt_ending: open}  # The move follows the observation at once, which saves five tokens.
    filter: {ratio: 1}
    reward: {placement: per_turn, normalization: identity}
    loss: {value_clip: 100}
    actor: {lr: 1e-3, betas: [0.9, 0.98], weight_decay: 0.1}
    critic: {policy_weight: 0.5, lr: 2e-3}
