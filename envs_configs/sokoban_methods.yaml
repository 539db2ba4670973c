# The task on which the methods are compared. A reply holds one or two listed moves, so a token, a
# turn and an episode are three different things.
defaults: [sokoban_ppo]

profiles:
  tiny:
    steps: 300
    turn: {max_actions: 2}
    advantage: {gamma: 0.9, turn_gamma: 0.75, lam: 0.7}
