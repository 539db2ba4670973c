# listed_moves on every group, with raw rewards, so that rare large payouts are not clipped.
defaults: [listed_moves]
steps: 20
reward: {normalization: identity}
filter: {ratio: 1}
