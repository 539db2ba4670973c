# The environment of a running OpenEnv server. Give its address as options.url.
defaults: [parts/neutral]
envs:
  openenv:
    id: ragenv/OpenEnv-v0
    max_actions: 20
turn:
  max_turns: 20
  max_actions: 1
val:
  baselines: false
