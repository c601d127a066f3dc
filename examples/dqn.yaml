# From this folder: simherd learn dqn.yaml --env stub:corridor
behaviors:
  Corridor:
    trainer_type: dqn:DQN
    max_steps: 20000
    time_horizon: 16
    summary_freq: 2000
    hyperparameters:
      learning_rate: 2.0e-3
      exploration_steps: 8000
    network_settings: {hidden_units: 64, normalize: true}
    reward_signals:
      extrinsic: {gamma: 0.95}
