# From this folder: simherd learn count_reward.yaml --env stub:maze
behaviors:
  Maze:
    trainer_type: ppo
    max_steps: 50000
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
      count_reward:CountReward:
        gamma: 0.95
        strength: 0.1
        bits: 16
