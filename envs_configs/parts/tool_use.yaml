# Shared by the tasks whose environment has tools. An episode that ends without an answer scores
# -1, to match their wrong_reward, so the model gains nothing by never answering.
turn:
  max_turns: 6
  format_penalty: 0
  length_penalty: 0
  unfinished_penalty: -1
context:
  think: false
  max_observation_tokens: 512
