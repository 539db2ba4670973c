# A model with random weights plays listed moves, and imitates the best of its own wins.
defaults: [listed_moves, from_scratch, parts/micro]
steps: 1000
train: {groups: 32, group_size: 8}
val: {every: 200}
context: {prompt_ending: open}  # The move follows the observation at once, which saves five tokens.
imitation: {weight: 1, alone: true, entropy: 0.25, replay: 3000, updates: 8, batch_episodes: 10}
actor: {decay_share: 0.7}
