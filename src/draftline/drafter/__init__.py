"""This package holds the drafter: its anchors, attention, forward pass and loss, and the files that store it."""
