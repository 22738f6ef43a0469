"""Scores stored drafters on the target's own responses to given prompts."""
