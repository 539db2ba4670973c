# Turn-level PPO on listed moves, from random weights.
defaults: [parts/micro_ppo]
steps: 200
train: {groups: 16, group_size: 4}
val: {groups: 200, every: 50}
advantage: {estimator: turn_gae, turn_gamma: 0.85, lam: 0.6}
update: {mini_batch_episodes: 8}
loss: {policy: turn_ppo, entropy: 0.1}
