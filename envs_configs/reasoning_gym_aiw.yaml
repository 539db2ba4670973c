# reasoning-gym's questions about siblings and friends. A brief warm start teaches the format.
defaults: [reasoning_gym]
envs:
  reasoning_gym:
    instructions: ""
    options: {task: aiw, level: 0}
warm_start:
  source: oracle

profiles:
  laptop:
    steps: 40
    warm_start: {episodes: 16, batch_episodes: 2}
    train: {groups: 12, group_size: 8}
    val: {groups: 128, every: 10, before_training: false}
    context: {max_reply_tokens: 12}
    actor: {lr: 3e-5}
    loss: {entropy: 0}
  tiny:
    context: {max_reply_tokens: 24}
