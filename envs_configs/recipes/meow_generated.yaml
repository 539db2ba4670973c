# meow_ppo for generated tasks, which have no epochs.
defaults: [meow_ppo]
epochs: null
