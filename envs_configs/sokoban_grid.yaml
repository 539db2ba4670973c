# Sokoban read from the grid, by the tiny model: a warm start from the oracle, and then PPO.
defaults: [parts/listed_moves]
model:
  name: tiny
envs:
  sokoban: &boards
    id: ragenv/Sokoban-v0
    max_actions: 10
    instructions: Sokoban  # A model with random weights cannot read the rules, so omit them.
  # The default generator mostly repeats a few short boards, which teach little. This second tag
  # adds boards that take 7 to 10 moves. Validation uses only the default boards.
  long:
    <<: *boards
    options: {solution_length: [7, 10]}
# Five moves cost 0.5, so a reply with no move must cost as much, or the model learns to make none.
turn: {format_penalty: -0.5, length_penalty: -0.5}
val:
  tags: [sokoban]
warm_start:
  source: oracle

profiles:
  tiny:
    steps: 40
    warm_start: {episodes: 45000, batch_episodes: 12, lr: 1e-3, betas: [0.9, 0.98], warmup_steps: 20, weight_decay: 0.1}
    train: {groups: 128, group_size: 8}
    filter: {ratio: 0.25}
    val: {groups: 1000, every: 10, baselines: true}
    actor: {lr: 5e-5}
    critic: {hidden: 0, sees_progress: false}
    loss: {entropy: 0.01}
