"""Plays exported models on a herd, and measures how well they do.

These modules log under `simherd.evaluation`, since logger names are public and were released so.
"""
