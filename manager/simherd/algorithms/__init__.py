"""PPO, POCA and SAC, with the reward signals and behavioral cloning that they share."""
