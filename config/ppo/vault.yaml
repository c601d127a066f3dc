# simherd learn config/ppo/vault.yaml --env stub:vault
# The agent learns short codes first. Without these lessons, the scene cannot be solved.
behaviors:
  Vault:
    trainer_type: ppo
    max_steps: 20000
    time_horizon: 64
    summary_freq: 5000
    hyperparameters:
      buffer_size: 1024
      batch_size: 128
      learning_rate: 3.0e-3
      learning_rate_schedule: constant
      beta: 1.0e-3
    network_settings: {hidden_units: 32}
    reward_signals:
      extrinsic: {gamma: 0.99}
environment_parameters:
  code_length:
    # A short code pays 0.5, so a lesson ends when 9 in 10 are opened.
    curriculum:
      - name: OneDigit
        value: 1
        completion_criteria:
          measure: reward
          behavior: Vault
          threshold: 0.45
          min_lesson_length: 100
      - name: ThreeDigits
        value: 3
        completion_criteria:
          measure: reward
          behavior: Vault
          threshold: 0.45
          min_lesson_length: 100
      - name: SixDigits
        value: 6
        completion_criteria:
          measure: reward
          behavior: Vault
          threshold: 0.45
          min_lesson_length: 100
      - name: FullCode
        value: 10
