# The baselines of `time_to_policy`: the values that ML-Agents uses for its examples of these names.
# All have a learning_rate of 3e-4, an epsilon of 0.2 and 3 epochs, which are the defaults.
3DBall:
  trainer_type: ppo
  time_horizon: 1000
  hyperparameters: {batch_size: 64, buffer_size: 12000, beta: 0.001, lambd: 0.99}
  network_settings: {normalize: true}
PushBlock:
  trainer_type: ppo
  hyperparameters: {batch_size: 128, buffer_size: 2048, beta: 0.01}
  network_settings: {hidden_units: 256}
Walker:
  trainer_type: ppo
  time_horizon: 1000
  hyperparameters: {batch_size: 2048, buffer_size: 20480}
  network_settings: {normalize: true, hidden_units: 256, num_layers: 3}
  reward_signals: {extrinsic: {gamma: 0.995}}
GridWorld:
  trainer_type: ppo
  time_horizon: 5
  hyperparameters: {batch_size: 32, buffer_size: 256}
  network_settings: {num_layers: 1}
  reward_signals: {extrinsic: {gamma: 0.9}}
Hallway:
  trainer_type: ppo
  hyperparameters: {batch_size: 128, buffer_size: 1024, beta: 0.03}
  network_settings: {memory: {sequence_length: 64, memory_size: 128}}
# These two have 128 hidden units, and not their examples' 256 and 512, to save hours.
DungeonEscape:
  trainer_type: poca
  hyperparameters:
    {batch_size: 1024, buffer_size: 10240, beta: 0.01, learning_rate_schedule: constant}
SoccerTwos:
  trainer_type: poca
  time_horizon: 1000
  hyperparameters: {batch_size: 2048, buffer_size: 20480, learning_rate_schedule: constant}
  self_play: {save_steps: 50000, team_change: 200000, swap_steps: 2000}
