# Mathematics problems, with Python that the model runs in code fences, as in ToRL.
defaults: [parts/tool_use]
envs:
  math:
    id: ragenv/CodeSandbox-v0
    options:
      task: math
      wrong_reward: -1
context:
  dialect: code

profiles:
  # The settings of verl-tool's ToRL recipe.
  gpu:
    model: {name: Qwen/Qwen2.5-Math-1.5B}
    envs: {math: {max_actions: 11}}
    train: {groups: 128, group_size: 16}
    turn: {max_turns: 11}
    context: {max_tokens: 4096, max_episode_tokens: 3072, max_reply_tokens: 3072}
    filter: {ratio: 1}
    advantage: {estimator: grpo}
    loss: {entropy: 0}
    update: {mini_batch_episodes: null}
