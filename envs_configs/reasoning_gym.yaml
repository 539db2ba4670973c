# A reasoning-gym task. Choose one with --env reasoning_gym/TASK, or a mix with options.task.
defaults: [parts/neutral]
envs:
  reasoning_gym:
    id: ragenv/ReasoningGym-v0
    max_actions: 1
recipe:
  pretrained: plain_ppo+grpo
  small: small_plain+grpo
  random: small_plain+grpo+from_scratch
