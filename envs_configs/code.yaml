# Programming against hidden tests, as in AceCoder.
defaults: [parts/tool_use]
envs:
  code:
    id: ragenv/CodeSandbox-v0
    options:
      task: code
      wrong_reward: -1
turn:
  max_turns: 3
context:
  dialect: code

profiles:
  # The settings of verl-tool's AceCoder recipe.
  gpu:
    model: {name: Qwen/Qwen2.5-3B-Instruct}
    train: {groups: 128, group_size: 16}
    context: {max_tokens: 4096, max_episode_tokens: 2560, max_reply_tokens: 2560}
    filter: {ratio: 1}
    advantage: {estimator: grpo}
    loss: {entropy: 0}
    update: {mini_batch_episodes: null}
