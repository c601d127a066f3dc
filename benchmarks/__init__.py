"""Measurements against mlagents-learn. Run each from the repository: `python -m benchmarks.X`."""
