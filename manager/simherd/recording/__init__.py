"""Records what a simulator is sent and what it answers, so that a failure can be played again."""
