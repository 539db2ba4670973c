# gym_ppo for short games of chance, where it takes many episodes to tell skill from luck.
defaults: [gym_ppo]
train: {groups: 256}
val: {groups: 2000, every: 50}
advantage: {turn_gamma: 1}
update: {mini_batch_episodes: 64}
actor: {lr: 1e-3}
