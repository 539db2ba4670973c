# Shared by the tasks that ragenv/Gym-v0 plays.
turn:
  max_turns: null
  max_actions: 1
context:
  history_window: 8
recipe:
  pretrained: long_starpo_s
  small: long_listed_moves
  random: gym_ppo
  without_gpu: random
# What differs by game. By default, max_actions is the id's own time limit, or else 100.
games:
  BabyAI: {max_actions: 64}
  Blackjack: {max_actions: 20, recipe: {random: chance_ppo}}
  MiniGrid: {max_actions: 64}
  Taxi: {max_actions: 25}  # The longest task takes 18. With 40, blind play wins most.
