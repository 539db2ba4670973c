# In the style of RAGEN's, with every key that it has.
defaults: [ppo_trainer, envs]
system: {CUDA_VISIBLE_DEVICES: "0"}
seed: {train: 20000, val: 321}
model_path: Qwen/Qwen2.5-0.5B-Instruct
micro_batch_size_per_gpu: 4
ppo_mini_batch_size: 32
enable_response_mask: True
grpo_advantage_length_weight: False
lora: {enabled: False, rank: 0, alpha: 64, target_modules: all-linear, local_temp_dir: lora_temp}
actor_rollout_ref:
  model:
    path: ${model_path}
    lora_rank: ${lora.rank}
    lora_alpha: ${lora.alpha}
    target_modules: ${lora.target_modules}
  actor:
    ppo_mini_batch_size: ${ppo_mini_batch_size}
    micro_batch_size_per_gpu: ${micro_batch_size_per_gpu}
    ppo_micro_batch_size_per_gpu: ${micro_batch_size_per_gpu}
    use_ref: True
    entropy_coeff: 0.002
    use_kl_loss: False
    kl_loss_coef: 0.003
    kl_loss_type: kl
    clip_ratio_low: 0.1
    clip_ratio_high: 0.3
    grpo_advantage_length_weight: ${grpo_advantage_length_weight}
    optim: {lr: 2e-6, betas: [0.8, 0.99]}
    lora: ${lora}
  ref: {log_prob_micro_batch_size_per_gpu: "${micro_batch_size_per_gpu}"}
  rollout:
    name: vllm
    log_prob_micro_batch_size_per_gpu: ${micro_batch_size_per_gpu}
    tensor_model_parallel_size: 1
    max_model_len: 3000
    prompt_length: 1
    response_length: 400
    gpu_memory_utilization: 0.6
    max_num_batched_tokens: 8192
    temperature: 0.9
    rollout_filter_ratio: 0.25
    rollout_filter_type: max_mean
    enforce_eager: True
    free_cache_engine: True
    tp_size_check: true
    val_kwargs: {do_sample: True, temperature: 0.4}
    lora: {enabled: "${lora.enabled}", rank: "${lora.rank}"}
critic:
  ppo_mini_batch_size: ${ppo_mini_batch_size}
  ppo_micro_batch_size_per_gpu: ${micro_batch_size_per_gpu}
  model:
    path: ${model_path}
    lora_rank: ${lora.rank}
  optim: {lr: 2e-5, betas: [0.7, 0.99]}
data: {max_prompt_length: null, max_response_length: null, train_batch_size: null}
algorithm:
  gamma: 0.99
  lam: 0.98
  high_level_gamma: 0.9
  bi_level_gae: False
  adv_estimator: gae
  use_kl_in_reward: False
  kl_penalty: kl
  kl_ctrl: {type: fixed, kl_coef: 0.001}
trainer:
  project_name: agents
  experiment_name: test
  total_training_steps: 200
  validation_steps: 2
  val_before_train: True
  n_gpus_per_node: 1
  nnodes: 1
  test_freq: 10
  save_freq: -1
  generations_to_log_to_wandb: {train: 5, val: 6}
  logger: [console]
agent_proxy:
  max_turn: 5
  action_sep: "||"
  max_actions_per_turn: 4
  use_turn_scores: False
  enable_think: True
  max_context_window: -1
  reward_normalization: {grouping: state, method: identity}
es_manager:
  format_penalty: -0.2
  train:
    env_groups: 8
    group_size: 16
    env_configs: {tags: [SimpleSokoban], n_groups: [8]}
  val:
    env_groups: 256
    group_size: 1
    env_configs: {tags: [SimpleSokoban], n_groups: [256]}
ctx_manager:
  generation:
    gen_config:
      response_length: ${actor_rollout_ref.rollout.response_length}
      temperature: ${actor_rollout_ref.rollout.temperature}
      top_p: ${actor_rollout_ref.rollout.top_p}
      top_k: ${actor_rollout_ref.rollout.top_k}
      kwargs: null
