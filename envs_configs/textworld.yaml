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
recipe:
  pretrained: meow_ppo
  small: small_ppo
  random: small_ppo+from_scratch
