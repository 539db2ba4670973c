# Tic-tac-toe by self-play, from random weights. It is validated against a random player.
recipe: self_play_ppo
envs:
  tictactoe:
    id: ragenv/TextArena-v0
    options: {game: TicTacToe-v0, opponent: self, view: cells, list_moves: true}
turn:
  max_actions: 1
  unfinished_penalty: -1
saved_groups: 2
if_random_weights:  # Such a model cannot read the rules.
  envs: {tictactoe: {instructions: ""}}
