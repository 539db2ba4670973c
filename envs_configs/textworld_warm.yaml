# TextWorld with a small model: a warm start from the oracle, and then PPO.
defaults: [textworld]
recipe: warm_ppo
