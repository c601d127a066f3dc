# simherd learn config/ppo/cartpole.yaml --env gym:CartPole-v1 --num-envs 16 --envs-per-worker 8
behaviors:
  CartPole-v1:
    trainer_type: ppo
    max_steps: 80000
    time_horizon: 64
    summary_freq: 10000
    hyperparameters:
      buffer_size: 2048
      batch_size: 128
      num_epoch: 8
      learning_rate: 1.0e-3
      beta: 1.0e-3
    network_settings: {hidden_units: 64, normalize: true}
