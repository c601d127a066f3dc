# simherd learn config/ppo/errand.yaml --env stub:errand
# The agent needs its goal signal. `environment_parameters: {blind: 1}` hides the goal,
# and then the scene cannot be solved.
behaviors:
  Errand:
    trainer_type: ppo
    max_steps: 20000
    time_horizon: 64
    summary_freq: 5000
    hyperparameters:
      buffer_size: 1024
      batch_size: 128
      learning_rate: 2.0e-3
      learning_rate_schedule: constant
      beta: 1.0e-3
    network_settings: {hidden_units: 32, goal_conditioning_type: hyper}
    reward_signals:
      extrinsic: {gamma: 0.5}  # no choice affects a later reward
