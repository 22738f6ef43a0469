"""Reads a target checkpoint: its config, its layers and the weights that it shares with a drafter."""
