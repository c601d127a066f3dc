# simherd learn config/sac/balance.yaml --env stub:balance
behaviors:
  3DBall:
    trainer_type: sac
    max_steps: 100000
    time_horizon: 1000
    summary_freq: 12000
    hyperparameters:
      buffer_size: 200000
      batch_size: 64
      steps_per_update: 10
      init_entcoef: 0.5
    network_settings: {normalize: true, hidden_units: 64}
