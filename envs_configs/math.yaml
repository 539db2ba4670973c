# Mathematics with Python in code fences, as in ToRL.
defaults: [parts/tool_use]
envs:
  math:
    id: ragenv/CodeSandbox-v0
    options:
      task: math
      wrong_reward: -1
context:
  dialect: code
