# Programming against hidden tests, as in AceCoder.
defaults: [parts/tool_use]
envs:
  code:
    id: ragenv/CodeSandbox-v0
    options:
      task: code
      wrong_reward: -1
turn:
  max_turns: 3
context:
  dialect: code
recipe:
  pretrained: acecoder
  small: small_tools
  random: small_tools+from_scratch
