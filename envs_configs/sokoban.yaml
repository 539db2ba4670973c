# 6x6 boards with one box, to be won in 10 moves.
envs:
  sokoban:
    id: ragenv/Sokoban-v0
    max_actions: 10

profiles:
  # One move per turn, chosen from the current observation alone. Episodes that reach the same
  # state then have the same prompt, which the sampler and the learner each compute only once.
  laptop:
    envs:
      sokoban:
        options:
          observation: words
    turn:
      max_turns: 10
      max_actions: 1
    context:
      dialect: bare
      restrict_actions: true
      show_status: false
      history_window: 1
    advantage:
      gamma: 0.85
