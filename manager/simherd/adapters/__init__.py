"""A herd behind the interfaces of Gymnasium, Stable-Baselines3, PettingZoo and ML-Agents."""
