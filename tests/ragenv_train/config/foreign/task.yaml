defaults: [base]
actor_rollout_ref: {rollout: {response_length: 8}}
agent_proxy: {max_turn: 2}
es_manager:
  train:
    env_groups: 4
    group_size: 2
    env_configs: {tags: [SimpleSokoban, FrozenLake], n_groups: [3, 1]}
  val:
    env_groups: 2
    env_configs: {tags: [OtherSymbols, BanditTest], n_groups: [1, 1]}
