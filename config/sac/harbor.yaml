# simherd learn config/sac/harbor.yaml --env stub:harbor
# Tug has both continuous and discrete actions. Crane has only discrete ones.
behaviors:
  Tug: &both
    trainer_type: sac
    max_steps: 60000
    summary_freq: 5000
    hyperparameters:
      learning_rate: 1.0e-3
      steps_per_update: 10
      buffer_init_steps: 500
      init_entcoef: 0.05
      tau: 0.02
    network_settings: {hidden_units: 64}
    reward_signals:
      extrinsic: {gamma: 0.95}
  Crane: *both
