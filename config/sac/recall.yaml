# simherd learn config/sac/recall.yaml --env stub:recall
# The agent must remember a door. Without `memory`, the scene cannot be solved.
behaviors:
  Recall:
    trainer_type: sac
    max_steps: 20000
    summary_freq: 5000
    hyperparameters:
      learning_rate: 3.0e-3
      steps_per_update: 20
      buffer_init_steps: 500
      init_entcoef: 0.05
      tau: 0.02
    network_settings:
      hidden_units: 32
      num_layers: 1
      memory: {sequence_length: 4, memory_size: 32}
