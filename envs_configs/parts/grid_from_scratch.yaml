# Shared by the presets in which a model with random weights learns Sokoban from the grid.
model:
  name: micro
envs:
  sokoban:
    id: ragenv/Sokoban-v0
    max_actions: 10
    instructions: Sokoban  # A model with random weights cannot read the rules, so omit them.
# Five moves cost 0.5, so a reply with no move must cost as much, or the model learns to make none.
turn: {format_penalty: -0.5, length_penalty: -0.5}

profiles:
  tiny:
    val: {groups: 500, baselines: true}
    checkpoints: {every: 100}
    filter: {ratio: 1}
    actor: {betas: [0.9, 0.98], weight_decay: 0.1}
