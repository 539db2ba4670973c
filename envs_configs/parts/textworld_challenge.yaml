# What --env textworld/CHALLENGE starts from. A game's content decides its split.
defaults: [textworld]
envs:
  textworld:
    max_actions: 30
    options: {instance_ids: null}
turn:
  max_turns: 30
recipe:
  pretrained: meow_generated
