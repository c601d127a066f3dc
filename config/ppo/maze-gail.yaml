# python -m unity_stub.record maze maze.demo
# simherd learn config/ppo/maze-gail.yaml --env stub:maze
# The agent learns only from the recording, and not from the maze's own reward.
behaviors:
  Maze:
    trainer_type: ppo
    max_steps: 100000
    summary_freq: 10000
    hyperparameters:
      buffer_size: 1024
      batch_size: 128
      learning_rate: 1.0e-3
      learning_rate_schedule: constant
      beta: 1.0e-2
    network_settings: {hidden_units: 64}
    reward_signals:
      gail:
        demo_path: maze.demo
        gamma: 0.5  # with more, staying alive for long pays better than reaching the goal
        use_actions: true
        learning_rate: 1.0e-3
        network_settings: {hidden_units: 64}
