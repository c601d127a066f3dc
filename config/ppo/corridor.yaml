# simherd learn config/ppo/corridor.yaml --env stub:corridor
behaviors:
  Corridor:
    trainer_type: ppo
    max_steps: 40000
    time_horizon: 64
    summary_freq: 5000
    hyperparameters:
      buffer_size: 2048
      batch_size: 128
      learning_rate: 1.0e-3
      learning_rate_schedule: constant
    network_settings: {hidden_units: 64, normalize: true}
