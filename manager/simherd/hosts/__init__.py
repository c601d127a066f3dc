"""What runs in a worker: one host and one codec for each kind of source."""
