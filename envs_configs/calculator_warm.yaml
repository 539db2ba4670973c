# Calculator in three turns: a short warm start to teach tool calls, and then GRPO with ASPO.
defaults: [calculator]
recipe: warm_aspo
turn:
  max_turns: 3
context:
  max_observation_tokens: 64
