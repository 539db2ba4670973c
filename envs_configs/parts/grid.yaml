# Shared by the presets in which a model with random weights learns Sokoban from the grid.
defaults: [sokoban]
# Five moves cost 0.5, so a reply with no move must cost as much, or the model learns to make none.
turn: {format_penalty: -0.5, length_penalty: -0.5}
if_random_weights:  # Such a model cannot read the rules.
  envs: {sokoban: {instructions: Sokoban}}
