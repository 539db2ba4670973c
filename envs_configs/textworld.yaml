# TextWorld: 2 rooms, 3 objects and quests of 4 steps, on meow-tea-taro's instance ids.
envs:
  textworld:
    id: ragenv/TextWorld-v0
    max_actions: 12
    options:
      task: w2-o3-q4
      instance_ids: {train: [50001, 55000], val: [40001, 40100], test: [1, 100]}
val:
  groups: 100
turn:
  max_turns: 12
  max_actions: 1
  format_penalty: 0
  length_penalty: 0
context:
  dialect: bare
  think: false
  show_status: false
  max_reply_tokens: 32

profiles:
  # The settings of meow-tea-taro's PPO recipe.
  gpu:
    model: {name: Qwen/Qwen2.5-1.5B-Instruct}
    epochs: 40
    train: {groups: 256, group_size: 1, temperature: 0.7}
    val: {temperature: 0.4, every: 5}
    context: {max_tokens: 3072}
    filter: {ratio: 1}
    kl: {reward_coef: 0.01}
    loss: {clip_high: 0.2, entropy: 0}
    update: {mini_batch_episodes: 256}
    checkpoints: {every: 40}
