# A brief warm start on boards of up to three moves. It teaches the reply format and a first reading
# of the grid. The longer boards, which are most of the task, are left to RL.
defaults: [grid_from_scratch]
envs:
  short:
    id: ragenv/Sokoban-v0
    max_actions: 10
    instructions: Sokoban
    options: {solution_length: [1, 3]}
train:
  tags: [sokoban]
warm_start:
  source: oracle
  tags: [short]

profiles:
  tiny:
    warm_start: {episodes: 4000, batch_episodes: 12, betas: [0.9, 0.98], warmup_steps: 20, weight_decay: 0.1}
    val: {before_training: false}
