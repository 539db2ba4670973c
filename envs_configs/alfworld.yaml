# ALFWorld: household tasks from its own download, with listed commands and GiGPO's rewards.
envs:
  alfworld:
    id: ragenv/ALFWorld-v0
    max_actions: 50
    options: {win_reward: 10, max_steps: null}
val:
  groups: 140
turn:
  max_turns: 50
  max_actions: 1
recipe:
  pretrained: gigpo
  small: listed_gigpo
  random: listed_gigpo+from_scratch
