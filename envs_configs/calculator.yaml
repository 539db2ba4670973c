# Calculator: two-step word problems with 4-digit numbers, and function calls.
defaults: [parts/tool_use]
envs:
  calculator:
    id: ragenv/Calculator-v0
    options:
      wrong_reward: -1

profiles:
  # The verl calculator recipe, with groups of 8, since ASPO does nothing in groups of one.
  gpu:
    model: {name: Qwen/Qwen2.5-3B-Instruct}
    train: {groups: 16, group_size: 8}
    context: {max_tokens: 2048, max_episode_tokens: 1024, max_reply_tokens: 1024}
    filter: {ratio: 1}
    aspo: {enabled: true}
    loss: {dual_clip: 10}
    update: {mini_batch_episodes: 64, critic_warmup: 10, offload: true}
    critic: {lr: 2e-6}
