# simherd learn config/ppo/picture.yaml --env stub:picture
# The agent needs its camera. `environment_parameters: {blind: 1}` makes the picture plain,
# and then the scene cannot be solved.
behaviors:
  Picture:
    trainer_type: ppo
    max_steps: 20000
    time_horizon: 64
    summary_freq: 5000
    hyperparameters:
      buffer_size: 1024
      batch_size: 128
      learning_rate: 1.0e-3
      learning_rate_schedule: constant
      beta: 1.0e-3
    network_settings: {hidden_units: 32, num_layers: 1, vis_encode_type: simple}
    reward_signals:
      extrinsic: {gamma: 0.5}  # no choice affects a later reward
