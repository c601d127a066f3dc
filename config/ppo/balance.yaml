# simherd learn config/ppo/balance.yaml --env stub:balance
# The hyperparameters are the values that ML-Agents uses for its 3DBall example.
behaviors:
  3DBall:
    trainer_type: ppo
    max_steps: 150000
    time_horizon: 1000
    summary_freq: 12000
    hyperparameters:
      buffer_size: 12000
      batch_size: 64
      num_epoch: 3
      learning_rate: 3.0e-4
      learning_rate_schedule: linear
      epsilon: 0.2
      beta: 1.0e-3
      lambd: 0.99
    network_settings:
      num_layers: 2
      hidden_units: 128
      normalize: true
    reward_signals:
      extrinsic: {gamma: 0.99, strength: 1.0}
