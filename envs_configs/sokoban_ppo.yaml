# Sokoban from random weights, with no oracle and no imitation: PPO with a critic.
defaults: [parts/grid]
recipe: grid_ppo
