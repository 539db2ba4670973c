# BabyAI's GoToObj from random weights, with no oracle: PPO with a critic.
defaults: [parts/listed_moves, parts/from_scratch]
envs:
  babyai:
    id: ragenv/BabyAI-v0
    max_actions: 12
    instructions: ""  # A model with random weights cannot read the rules, so omit them.
    options: {level: GoToObj}
turn:
  max_turns: 12
  max_actions: 1

profiles:
  tiny:
    steps: 200
    train: {groups: 16, group_size: 4}
    val: {groups: 200, every: 50}
    turn: {max_turns: 12}
    advantage: {estimator: turn_gae, turn_gamma: 0.85, lam: 0.6}
    update: {mini_batch_episodes: 8}
    loss: {policy: turn_ppo, entropy: 0.1}
