# python -m unity_stub.record maze maze.demo
# simherd learn config/ppo/maze-cloning.yaml --env stub:maze
# The agent learns only from the recording, and not from the maze's own reward.
behaviors:
  Maze:
    trainer_type: ppo
    max_steps: 30000
    summary_freq: 10000
    hyperparameters:
      buffer_size: 1024
      batch_size: 128
      learning_rate: 1.0e-3
      learning_rate_schedule: constant
      beta: 1.0e-2
    network_settings: {hidden_units: 64}
    reward_signals:
      extrinsic: {strength: 0}
    behavioral_cloning: {demo_path: maze.demo, batch_size: 32}
