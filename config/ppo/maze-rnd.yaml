# simherd learn config/ppo/maze-rnd.yaml --env stub:maze
behaviors:
  Maze:
    trainer_type: ppo
    max_steps: 120000
    summary_freq: 10000
    hyperparameters:
      buffer_size: 1024
      batch_size: 128
      learning_rate: 1.0e-3
      learning_rate_schedule: constant
      beta: 1.0e-2
    network_settings: {hidden_units: 64}
    reward_signals:
      extrinsic: {gamma: 0.95}
      rnd:
        gamma: 0.95
        strength: 1.0
        learning_rate: 3.0e-4
        network_settings: {hidden_units: 64}
