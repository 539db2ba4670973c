# Shared by the tasks that bring their own prompts and rewards. Nothing is added to either.
turn:
  format_penalty: 0
  length_penalty: 0
context:
  think: false
recipe:
  pretrained: plain_ppo
  small: small_plain
  random: small_plain+from_scratch
