format_version: 2
env: sokoban
recipe: listed_moves
profile: laptop
seed: 0
steps: 2
epochs: null
saved_groups: 1
custom: {}
model:
  name: base
  subfolder: ''
  device: cpu
  dtype: float32
  train_vision: null
  image_processor: {}
envs:
  sokoban:
    id: ragenv/Sokoban-v0
    options:
      solution_length:
      - 1
      - 2
    max_actions: 10
    instructions: null
    extra_instructions: ''
    blank_images: false
    threaded: null
    seconds: 600.0
    turn: {}
    context: {}
    split_version: 2
train:
  groups: 2
  group_size: 2
  tags: null
  n_groups: null
  first_seed: 10000
  temperature: 1.0
  top_p: 1.0
  top_k: null
val:
  groups: 2
  group_size: 1
  tags: null
  n_groups: null
  first_seed: 123
  temperature: 0.5
  top_p: 1.0
  top_k: null
  every: 40
  max_turns: null
  baselines: true
  before_training: true
turn:
  max_turns: 2
  max_actions: 1
  min_turns: 0
  force_last_answer: false
  call_tool_first: false
  format_penalty: -0.1
  length_penalty: -0.1
  idle_penalty: null
  unfinished_penalty: 0.0
context:
  dialect: bare
  think: false
  restrict_actions: true
  action_separator: '||'
  system_message: null
  show_status: false
  show_tools: true
  observations: auto
  stop_strings: []
  end_ids: []
  turn_end: null
  turn_separator: null
  chat_template: null
  prompt_ending: header
  history_window: 1
  history: auto
  max_tokens: 512
  max_reply_tokens: 32
  max_first_tokens: null
  max_episode_tokens: null
  max_observation_tokens: null
  observation_keep: end
  overflow: drop
  max_summary_tokens: null
  summary_request: The earlier turns will now be removed. Write a short summary of
    all that you still need from them. Take no action.
  train_on: replies
reward:
  placement: last_token
  normalization: identity
  grouping: state
judge: null
curriculum:
  by: null
  threshold: 0.7
  window: 64
  review: 0.5
  low_weight: 0.2
overlong:
  buffer: 0
  penalty: 1.0
refill:
  rounds: 0
  metric: score
self_play:
  baseline_decay: 0.95
filter:
  rank: std
  ratio: 1.0
  count: 1
  metric: std
  prefer: high
  keep_zero: true
  slack: 0.01
  scale_loss: none
  max_empty_steps: null
advantage:
  estimator: gae
  gamma: 0.85
  lam: 1.0
  value_lam: null
  adaptive_lam: null
  turn_gamma: 0.95
  divide_by_std: true
  length_weight: false
  weigh_by_spread: false
  step_weight: 1.0
aspo:
  enabled: false
  delta: -2.0
  k: 0.7
  marks:
  - call
  require_clean_run: false
kl:
  reward_coef: 0.01
  reward_estimator: k1
  target: 0.1
  horizon: 10000
  loss_coef: 0.0
  loss_estimator: k3
loss:
  policy: ppo
  clip_low: 0.2
  clip_high: 0.28
  dual_clip: 3.0
  value_clip: 100.0
  entropy: 0.08
  entropy_on: actions
  aggregation: token-mean
  norm_length: null
  importance_cap: null
  skip_unfinished: false
  skip_void: false
imitation:
  weight: 0.0
  alone: false
  episodes: best
  entropy: 0.0
  replay: 0
  batch_episodes: 16
  updates: 1
distill:
  teacher: null
  subfolder: ''
  coef: 1.0
update:
  epochs: 1
  mini_batch_episodes: 64
  micro_batch_tokens: 2048
  critic_warmup: 0
  recompute_activations: false
  offload: false
  eager: false
actor:
  lr: 0.01
  optimizer: adamw
  betas:
  - 0.9
  - 0.99
  eps: 1.0e-08
  weight_decay: 0.01
  max_grad_norm: 1.0
  warmup_steps: 2
  decay_share: 0.0
  decay: linear
  final_lr_share: 0.0
  freeze_embeddings: true
  frozen_layers: 0
critic:
  lr: 0.001
  optimizer: adamw
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  max_grad_norm: 1.0
  warmup_steps: 2
  decay_share: 0.0
  decay: linear
  final_lr_share: 0.0
  backbone: own
  hidden: 0
  policy_weight: 0.0
  sees_progress: false
  model: null
  subfolder: ''
lora:
  rank: 0
  alpha: null
  target_modules: all-linear
warm_start:
  lr: 0.0002
  optimizer: adamw
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  max_grad_norm: 1.0
  warmup_steps: 5
  decay_share: 0.5
  decay: linear
  final_lr_share: 0.0
  source: []
  tags: null
  episodes: 1000
  epochs: 1
  batch_episodes: 8
checkpoints:
  every: 40
  keep: 2
  keep_best: false
  repo: null
wandb:
  project: null
  name: null
  group: null
  mode: offline
  train_episodes: 8
  val_episodes: 20
sampler:
  engine: torch
  url: null
  served_model: null
  weights_folder: null
  replicas: 0
  staleness: 0
  max_replies: 1024
  batched_tokens: 4096
  cache_tokens: null
  tensor_parallel: 1
  memory_share: 0.5
  eager: false
  free_cache: true
  seconds: 600.0
cluster:
  workers: 1
  workers_per_node: null
  env_workers: 0
  address: null
  max_restarts: 3
  start_seconds: 60.0
  call_seconds: 3600.0
