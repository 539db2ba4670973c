# Shared by the presets whose environment has tools. An episode that ends without an answer scores
# -1, to match the presets' wrong_reward, so the model gains nothing by never answering.
turn:
  max_turns: 6
  format_penalty: 0
  length_penalty: 0
  unfinished_penalty: -1
context:
  think: false
  max_observation_tokens: 512

profiles:
  laptop:
    turn:
      max_turns: 3
    context:
      max_reply_tokens: 96
      max_observation_tokens: 64
