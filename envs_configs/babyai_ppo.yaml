# BabyAI's GoToObj from random weights, with no oracle: turn-level PPO.
recipe: scratch_turn_ppo
envs:
  babyai:
    id: ragenv/BabyAI-v0
    max_actions: 12
    options: {level: GoToObj}
turn:
  max_turns: 12
  max_actions: 1
if_random_weights:  # Such a model cannot read the rules.
  envs: {babyai: {instructions: ""}}
