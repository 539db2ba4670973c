# Sokoban in StarPO's format: free text that opens with reasoning, and up to five moves in a reply.
# After a warm start, the model imitates the best of its own wins.
defaults: [parts/short_boards_first]
context: {show_status: false, history_window: 1}
imitation: {weight: 1, alone: true, entropy: 0.04, replay: 2000, updates: 10, batch_episodes: 10}

profiles:
  tiny:
    steps: 300
    train: {groups: 32, group_size: 8}
    val: {every: 100}
    context: {think: true, max_reply_tokens: 40}
    actor: {lr: 1e-3, decay_share: 0.7}
