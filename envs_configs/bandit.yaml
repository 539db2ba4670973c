# Bandit: one pull of a safe arm, or of a risky arm that pays more on average.
envs:
  bandit:
    id: ragenv/Bandit-v0
    max_actions: 1
recipe:
  pretrained: starpo_s
  small: small_bandit
  random: small_bandit+from_scratch
