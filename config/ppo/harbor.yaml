# simherd learn config/ppo/harbor.yaml --env stub:harbor
behaviors:
  Tug:
    trainer_type: ppo
    max_steps: 60000
    time_horizon: 64
    summary_freq: 5000
    hyperparameters:
      buffer_size: 2048
      batch_size: 128
      learning_rate: 1.0e-3
      lambd: 0.9
    network_settings: {hidden_units: 64, normalize: true}
    reward_signals:
      extrinsic: {gamma: 0.95}
  Crane:
    trainer_type: ppo
    max_steps: 60000
    time_horizon: 32
    summary_freq: 5000
    hyperparameters:
      buffer_size: 2048
      batch_size: 128
      learning_rate: 1.0e-3
      learning_rate_schedule: constant
      beta: 1.0e-3
    network_settings: {hidden_units: 32, normalize: true}
    reward_signals:
      extrinsic: {gamma: 0.9}
