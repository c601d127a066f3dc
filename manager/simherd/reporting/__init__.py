"""What a run tells people: the console, TensorBoard and timers."""
