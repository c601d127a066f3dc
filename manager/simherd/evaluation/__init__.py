"""Plays exported models on a herd, and measures how well they do."""
