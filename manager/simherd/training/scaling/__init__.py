"""`--num-envs auto`: finds the number of simulators that pays, and keeps it up to date."""
