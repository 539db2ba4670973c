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
# Each game's entry of envs. Gymnasium's other games have their own time limit as max_actions.
games:
  any: {max_actions: 100}
  BabyAI: {max_actions: 64}
  Blackjack: {max_actions: 20}
  MiniGrid: {max_actions: 64}
  Taxi: {max_actions: 40}
