# PPO on listed moves, from random weights, with the large groups and entropy bonus that self-play needs.
defaults: [parts/micro_ppo]
steps: 300
train: {groups: 16, group_size: 16}
val: {every: 50}
advantage: {estimator: gae, gamma: 0.9, lam: 0.5}
update: {mini_batch_episodes: 32}
loss: {entropy: 0.15}
