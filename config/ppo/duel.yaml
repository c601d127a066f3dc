# simherd learn config/ppo/duel.yaml --env stub:duel
behaviors:
  Duel:
    trainer_type: ppo
    max_steps: 150000
    summary_freq: 10000
    checkpoint_interval: 10000
    keep_checkpoints: 20
    hyperparameters:
      buffer_size: 2048
      batch_size: 256
      learning_rate: 2.0e-3
      beta: 2.0e-3
    network_settings: {hidden_units: 64}
    reward_signals:
      extrinsic: {gamma: 0.99}
    self_play:
      save_steps: 10000
      swap_steps: 2000
      team_change: 50000
      window: 10
      play_against_latest_model_ratio: 0.5
