"""A run's folder, and the status, metrics and checkpoints that are stored in it."""
