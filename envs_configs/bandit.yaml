# Bandit: one pull of a safe arm, or of a risky arm that pays more on average.
defaults: [parts/listed_moves]
envs:
  bandit:
    id: ragenv/Bandit-v0
    max_actions: 1

profiles:
  laptop:
    steps: 20
    # The profile's asym_clip would clip the rare large payouts that make the risky arm better.
    reward:
      normalization: identity
    filter:
      ratio: 1
