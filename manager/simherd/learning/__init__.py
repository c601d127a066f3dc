"""Networks, rollouts, algorithms and export. Knows nothing of processes or gRPC."""
