# The standard tags: RAGEN's text environments, under RAGEN's names. You can pass one to --env, or
# name it in train.tags or val.tags, without defining it under envs.
envs:
  SimpleSokoban:
    id: ragenv/Sokoban-v0
  LargerSokoban:
    id: ragenv/Sokoban-v0
    options: {size: 8, num_boxes: 2, solution_length: [1, 10]}
  SokobanDifferentGridVocab:
    id: ragenv/Sokoban-v0
    options: {symbols: W.GCBA@}
  FrozenLake:
    id: ragenv/FrozenLake-v0
  Bandit:
    id: ragenv/Bandit-v0
    max_actions: 1
  BanditTest:
    id: ragenv/Bandit-v0
    max_actions: 1
    options: {low_arm: Trader, high_arm: Librarian}
  Countdown:
    id: ragenv/Countdown-v0
    max_actions: 1
