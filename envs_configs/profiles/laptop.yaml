# A machine without a GPU: a small model, small batches and few validations.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
train: {groups: 8, group_size: 8}
val: {groups: 64, every: 40}
checkpoints: {every: 40}
