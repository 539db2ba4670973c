# verl-tool's AceCoder: GRPO for programming.
defaults: [torl]
model: {name: Qwen/Qwen2.5-3B-Instruct}
context: {max_episode_tokens: 2560, max_reply_tokens: 2560}
