# Your own questions, in --dataset, with any tools and rewards.
defaults: [parts/neutral]
envs:
  qa:
    id: ragenv/QA-v0
    max_actions: 30
turn:
  max_turns: 10
