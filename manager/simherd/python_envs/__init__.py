"""The host for environments that are Python objects: Gymnasium `Env`s and `BaseEnv`s."""
