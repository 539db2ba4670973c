# A reasoning-gym task as a curriculum of its four levels. Choose it with envs.level0.options.task.
defaults: [parts/neutral]
envs:
  level0: {id: ragenv/ReasoningGym-v0, options: {task: chain_sum, level: 0}}
  level1: {id: ragenv/ReasoningGym-v0, options: {task: "${envs.level0.options.task}", level: 1}}
  level2: {id: ragenv/ReasoningGym-v0, options: {task: "${envs.level0.options.task}", level: 2}}
  level3: {id: ragenv/ReasoningGym-v0, options: {task: "${envs.level0.options.task}", level: 3}}
curriculum:
  by: level
recipe:
  pretrained: plain_ppo+grpo
  small: small_plain+grpo
  random: small_plain+grpo+from_scratch
