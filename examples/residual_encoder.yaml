# From this folder: simherd learn residual_encoder.yaml --env stub:balance
behaviors:
  3DBall:
    trainer_type: ppo
    max_steps: 40000
    time_horizon: 64
    summary_freq: 10000
    hyperparameters: {buffer_size: 2048, batch_size: 256, learning_rate: 5.0e-4}
    network_settings:
      normalize: true
      hidden_units: 64
      num_layers: 0
      encoder: residual_encoder:ResidualEncoder
      encoder_args: {blocks: 1}
