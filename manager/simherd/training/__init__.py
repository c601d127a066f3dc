"""The loop of a run: collecting steps, learning from them, lessons and self-play."""
