# FrozenLake: 4x4 and slippery, to be crossed in 10 moves.
defaults: [parts/listed_moves]
envs:
  frozen_lake:
    id: ragenv/FrozenLake-v0
    max_actions: 10
