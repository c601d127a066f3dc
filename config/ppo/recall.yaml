# simherd learn config/ppo/recall.yaml --env stub:recall
# The agent must remember a door. Without `memory`, the scene cannot be solved.
behaviors:
  Recall:
    trainer_type: ppo
    max_steps: 20000
    time_horizon: 64
    summary_freq: 5000
    hyperparameters:
      buffer_size: 1024
      batch_size: 128
      learning_rate: 3.0e-3
      learning_rate_schedule: constant
      beta: 1.0e-3
    network_settings:
      hidden_units: 32
      num_layers: 1
      memory: {sequence_length: 4, memory_size: 32}
    reward_signals:
      extrinsic: {gamma: 0.99}
