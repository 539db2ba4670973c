# ALFWorld as meow-tea-taro plays it: no list of commands, 24 turns, and 1 for a win.
envs:
  alfworld:
    id: ragenv/ALFWorld-v0
    max_actions: 24
    options: {admissible: false, max_steps: null}
val:
  groups: 140
turn:
  max_turns: 24
  max_actions: 1
  format_penalty: 0
  length_penalty: 0
context:
  dialect: bare
  think: false
  show_status: false
  max_reply_tokens: 32
recipe:
  pretrained: meow_ppo
  small: small_ppo
  random: small_ppo+from_scratch
