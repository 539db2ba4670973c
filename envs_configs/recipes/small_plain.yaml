# small_ppo on every group, with raw rewards, longer replies and a lower learning rate.
defaults: [small_ppo]
context: {max_reply_tokens: 128, max_tokens: 4096}
reward: {normalization: identity}
filter: {ratio: 1}
actor: {lr: 1e-5}
