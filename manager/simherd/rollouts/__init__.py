"""Acting, and the experience that it yields: trajectories, buffers and advantages."""
