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
  unfinished_penalty: 0  # Giving no answer scores 0, as a wrong answer does here.
recipe:
  pretrained: cosmos_grpo
  small: small_tools
  random: small_tools+from_scratch
