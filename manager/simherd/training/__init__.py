"""A run: collecting, learning, checkpoints and the results folder."""
