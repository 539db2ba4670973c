# Calculator: two-step word problems with 4-digit numbers, and function calls.
defaults: [parts/tool_use]
envs:
  calculator:
    id: ragenv/Calculator-v0
    options:
      wrong_reward: -1
recipe:
  pretrained: verl_aspo
  small: small_tools
  random: small_tools+from_scratch
