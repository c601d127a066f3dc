"""The `reward_signals`: the simulator's own reward, and those that a network works out."""
