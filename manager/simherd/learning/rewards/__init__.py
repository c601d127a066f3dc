"""`reward_signals`: rewards that a network works out, beside the simulator's own."""
