# Shared by the presets whose environment lists its actions, such as Sokoban's four moves.
# Under the laptop profile, each reply is restricted to one listed action, and the prompt shows only
# the current observation. Episodes that reach the same state then have the same prompt, which the
# sampler and the learner each compute only once.
profiles:
  laptop:
    train:
      groups: 12
      group_size: 32
    val:
      groups: 256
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
    loss:
      entropy: 0.08
