# Mathematics problems, with Python that the model runs in code fences, as in ToRL.
defaults: [parts/tool_use]
envs:
  math:
    id: ragenv/CodeSandbox-v0
    max_actions: 11
    options:
      task: math
      wrong_reward: -1
turn:
  max_turns: 11
context:
  dialect: code
recipe:
  pretrained: torl
  small: small_tools
  random: small_tools+from_scratch
