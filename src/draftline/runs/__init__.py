"""Reads and writes a run's folder, with the status, metrics and checkpoints that are stored in it."""
