# The hyperparameters of `throughput`: the values that ML-Agents uses for its examples of these names.
3DBall: &3DBall
  trainer_type: ppo
  time_horizon: 1000
  hyperparameters: {batch_size: 64, buffer_size: 12000, num_epoch: 3, beta: 0.001, lambd: 0.99}
  network_settings: {normalize: true}
3DBall-POCA: {<<: *3DBall, trainer_type: poca}
3DBall-SAC:
  trainer_type: sac
  time_horizon: 1000
  hyperparameters: {batch_size: 64, buffer_size: 200000, steps_per_update: 10, init_entcoef: 0.5}
  network_settings: {normalize: true, hidden_units: 64}
PushBlock:
  trainer_type: ppo
  hyperparameters: {batch_size: 128, buffer_size: 2048, num_epoch: 3, beta: 0.01}
  network_settings: {hidden_units: 256}
PushBlockCollab:
  trainer_type: poca
  hyperparameters:
    {batch_size: 1024, buffer_size: 10240, num_epoch: 3, beta: 0.01, learning_rate_schedule: constant}
  network_settings: {hidden_units: 256}
Crawler:
  trainer_type: ppo
  time_horizon: 1000
  hyperparameters: {batch_size: 2048, buffer_size: 20480, num_epoch: 3}
  network_settings: {normalize: true, hidden_units: 512, num_layers: 3}
  reward_signals: {extrinsic: {gamma: 0.995}}
GridWorld:
  trainer_type: ppo
  time_horizon: 5
  hyperparameters: {batch_size: 32, buffer_size: 256, num_epoch: 3}
  network_settings: {num_layers: 1}
  reward_signals: {extrinsic: {gamma: 0.9}}
