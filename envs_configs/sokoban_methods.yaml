# The task on which the methods are compared. A reply holds one or two listed moves, so a token, a
# turn and an episode are three different things. The boards are short, to keep each run brief.
defaults: [sokoban_ppo]
envs:
  sokoban:
    max_actions: 5
    options: {solution_length: [1, 4]}

profiles:
  tiny:
    steps: 300
    val: {every: 100}
    turn: {max_actions: 2}
    advantage: {gamma: 0.9, turn_gamma: 0.75, lam: 0.7}
