# RAGEN's plain StarPO: no group filter, a symmetric PPO clip and a KL penalty.
defaults: [starpo_s]
filter: {ratio: 1}
loss: {clip_high: 0.2}
kl: {reward_coef: 0.001}
