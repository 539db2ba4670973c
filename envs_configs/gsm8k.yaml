# GSM8K with a calculator. Validation is held out of the training rows.
defaults: [parts/tool_use]
envs:
  gsm8k:
    id: ragenv/Calculator-v0
    instructions: "Solve the problem. End with a line of the form: #### answer"
    options:
      dataset:
        train: openai/gsm8k:main@train
        val: null
        test: openai/gsm8k:main@test
turn:
  max_turns: 5
  unfinished_penalty: 0  # Giving no answer scores 0, as a wrong answer does in this preset.

profiles:
  # The settings of cosmos-rl's GRPO example. That example offers an answer checker instead of the
  # calculator: add options.tools=calc_gsm8k_reward to do the same.
  gpu:
    model: {name: Qwen/Qwen2.5-3B-Instruct}
    train: {group_size: 16, temperature: 0.9}
    context: {max_episode_tokens: 1024, max_reply_tokens: 1024}
    filter: {ratio: 1}
    advantage: {estimator: grpo}
    loss: {clip_high: 0.2, entropy: 0}
