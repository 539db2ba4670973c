# A BabyAI level, described in words. Choose one with --env babyai/LEVEL.
defaults: [parts/listed_moves]
envs:
  babyai:
    id: ragenv/BabyAI-v0
    max_actions: 64
turn:
  max_turns: 64
  max_actions: 1
context:
  history_window: 8

profiles:
  laptop:
    train: {groups: 8, group_size: 8}
    val: {groups: 64}
    turn: {max_turns: 64}
