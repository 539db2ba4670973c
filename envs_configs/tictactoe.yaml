# Tic-tac-toe by self-play, from random weights. It is validated against a random player.
defaults: [parts/listed_moves, parts/from_scratch]
envs:
  tictactoe:
    id: ragenv/TextArena-v0
    instructions: ""  # A model with random weights cannot read the rules, so omit them.
    options: {game: TicTacToe-v0, opponent: self, view: cells, list_moves: true}
turn:
  max_actions: 1
  unfinished_penalty: -1
saved_groups: 2

profiles:
  tiny:
    steps: 300
    train: {groups: 16, group_size: 16}
    val: {every: 50}
    advantage: {estimator: gae, gamma: 0.9, lam: 0.5}
    update: {mini_batch_episodes: 32}
    loss: {entropy: 0.15}
