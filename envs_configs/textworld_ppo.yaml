# TextWorld in free text. A warm start on a few games teaches the commands, and PPO does the rest.
defaults: [textworld]
recipe: warm_turn_ppo
