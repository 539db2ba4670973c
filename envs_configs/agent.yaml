# Your own agent, as --agent or --agent-command, on the tasks in --dataset.
defaults: [parts/neutral]
envs:
  agent:
    id: ragenv.endpoint:AgentEnv
turn:
  max_turns: 50
val:
  baselines: false
