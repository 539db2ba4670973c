# GiGPO for a small model: each reply is one listed action, and the prompt shows the last two turns.
defaults: [small_ppo]
train: {groups: 4, group_size: 8}
val: {groups: 32}
context: {dialect: bare, restrict_actions: true, show_status: false, history_window: 3, max_reply_tokens: 64}
reward: {placement: per_turn}
filter: {ratio: 1}
advantage: {estimator: gigpo}
