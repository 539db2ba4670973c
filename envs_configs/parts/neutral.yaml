# Shared by the presets for the user's own tasks. Nothing is added to a prompt or to a reward, and
# every group is trained on.
turn:
  format_penalty: 0
  length_penalty: 0
context:
  think: false
  max_reply_tokens: 1024
  max_tokens: 8192
reward:
  normalization: identity
filter:
  ratio: 1

profiles:
  laptop:
    context: {max_reply_tokens: 128, max_tokens: 4096}
    actor: {lr: 1e-5}
  tiny:
    actor: {lr: 3e-4}
