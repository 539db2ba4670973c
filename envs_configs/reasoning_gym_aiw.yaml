# reasoning-gym's questions about siblings and friends. A brief warm start teaches the format.
defaults: [reasoning_gym]
recipe: warm_grpo
envs:
  reasoning_gym:
    instructions: ""  # The warm start shows how to answer.
    options: {task: aiw, level: 0}
