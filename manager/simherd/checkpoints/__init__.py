"""What a run stores: the format of checkpoints, the results folder, and imports from ML-Agents.

These modules log under `simherd.training`, since logger names are public and were released so.
"""
