# Sokoban: 6x6 boards with one box, to be won in 10 moves.
defaults: [parts/listed_moves]
envs:
  sokoban:
    id: ragenv/Sokoban-v0
    max_actions: 10
