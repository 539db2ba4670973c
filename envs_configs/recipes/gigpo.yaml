# verl-agent's GiGPO for ALFWorld: no critic, and a prompt that shows the last two turns.
model: {name: Qwen/Qwen2.5-1.5B-Instruct}
steps: 150
train: {groups: 16, group_size: 8}
val: {temperature: 0.4, every: 5}
context: {think: true, history_window: 3, max_tokens: 2560, max_reply_tokens: 512}
reward: {placement: per_turn}
filter: {ratio: 1}
advantage: {estimator: gigpo, turn_gamma: 0.95}
kl: {loss_coef: 0.01}
loss: {clip_high: 0.2}
update: {mini_batch_episodes: 8}  # About as many turns as its mini-batch of 256.
actor: {lr: 1e-6}
