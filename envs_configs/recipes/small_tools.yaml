# small_ppo with replies that are long enough for a tool call.
defaults: [small_ppo]
context: {max_reply_tokens: 96}
