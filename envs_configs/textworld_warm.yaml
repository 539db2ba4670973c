# TextWorld on a laptop: a warm start from the oracle, and then PPO.
defaults: [textworld]
warm_start:
  source: oracle

profiles:
  laptop:
    steps: 4
    warm_start: {episodes: 1000, batch_episodes: 4}
    train: {groups: 16, group_size: 4}
    val: {groups: 100, every: null, before_training: false}
    filter: {ratio: 0.25}
    actor: {lr: 1e-5}
    critic: {hidden: 0, sees_progress: false}
    loss: {entropy: 0}
