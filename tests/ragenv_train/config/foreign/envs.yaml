custom_envs:
  SimpleSokoban:
    env_type: sokoban
    max_actions_per_traj: 10
    env_instruction: "Mind the corners."
    max_tokens: 100
    env_config: {dim_x: 6, dim_y: 7, num_boxes: 1, max_steps: 100}
  OtherSymbols:
    env_type: sokoban
    env_config:
      search_depth: 8
      grid_lookup: {0: W, 1: ".", 2: G, 3: C, 4: B, 5: A, 6: "@"}
      grid_vocab: {W: wall}
  Pictures: {env_type: sokoban, env_config: {render_mode: rgb_array}}
  FrozenLake: {env_type: frozen_lake, max_actions_per_traj: 10, env_config: null}
  BanditTest: {env_type: bandit, max_actions_per_traj: 1, env_config: {lo_arm_name: Trader, hi_arm_name: Librarian}}
  House: {env_type: alfworld, max_actions_per_traj: 50}
  NewHouse: {env_type: alfworld, env_config: {eval_dataset: eval_out_of_distribution, score: 2}}
  OwnHouse: {env_type: alfworld, env_config: {config_file: mine.yaml}}
  WebShop: {env_type: webshop, max_actions_per_traj: 9, env_config: {dataset: small}}
