# simherd learn config/poca/rescue.yaml --env stub:rescue
# One agent must give itself up to save its group. With `trainer_type: ppo`, none learns to.
behaviors:
  Rescue:
    trainer_type: poca
    max_steps: 30000
    summary_freq: 5000
    hyperparameters:
      buffer_size: 1024
      batch_size: 128
      learning_rate: 1.0e-3
      learning_rate_schedule: constant
      beta: 1.0e-3
    network_settings: {hidden_units: 32}
