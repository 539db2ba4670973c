# Self-imitation in StarPO's format, from random weights, after a warm start from the oracle.
# A reply is free text that opens with reasoning, and holds up to five moves.
defaults: [small_ppo, from_scratch, parts/micro]
steps: 300
warm_start: {source: oracle, episodes: 4000, batch_episodes: 12, betas: [0.9, 0.98], warmup_steps: 20, weight_decay: 0.1}
train: {groups: 32, group_size: 8}
val: {every: 100, before_training: false}
context: {think: true, max_reply_tokens: 40, show_status: false, history_window: 1}
imitation: {weight: 1, alone: true, entropy: 0.04, replay: 2000, updates: 10, batch_episodes: 10}
actor: {decay_share: 0.7}
