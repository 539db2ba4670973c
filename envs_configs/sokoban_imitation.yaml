# Sokoban read from the grid, with no oracle: the model imitates the best of its own wins.
defaults: [parts/listed_moves, parts/grid_from_scratch]
envs:
  # The default boards are mostly short. Once the model wins half of those, these join in.
  long:
    id: ragenv/Sokoban-v0
    max_actions: 10
    instructions: Sokoban
    options: {solution_length: [6, 10]}
val:
  tags: [sokoban]
curriculum: {by: level, threshold: 0.5, review: 0.55}
imitation: {weight: 1, alone: true, entropy: 0.25, replay: 3000, updates: 8, batch_episodes: 10}

profiles:
  tiny:
    steps: 1000
    train: {groups: 32, group_size: 8}
    val: {every: 200}
    context: {prompt_ending: open}  # The move follows the grid at once, which saves five tokens.
    actor: {lr: 1e-3, decay_share: 0.7}
