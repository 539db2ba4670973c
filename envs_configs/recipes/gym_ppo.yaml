# grid_ppo for Gymnasium's games, whose episodes are longer and whose actions have longer names.
defaults: [grid_ppo]
steps: 200
val: {groups: 200, every: 25}
advantage: {estimator: turn_gae, turn_gamma: 0.9, lam: 0.7}
