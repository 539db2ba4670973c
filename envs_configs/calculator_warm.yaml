# Calculator on a laptop: a short warm start to teach tool calls, and then GRPO with ASPO.
defaults: [calculator]
warm_start:
  source: oracle

profiles:
  laptop:
    steps: 12
    warm_start: {episodes: 320, batch_episodes: 4}
    train: {groups: 12, group_size: 4}
    val: {groups: 64, every: 4}
    context: {max_reply_tokens: 64}
    filter: {rank: variance_share, ratio: 1}
    advantage: {estimator: grpo}
    aspo: {enabled: true}
    actor: {lr: 2e-5}
    loss: {entropy: 0}
