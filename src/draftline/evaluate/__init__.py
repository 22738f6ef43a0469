"""Scores a stored drafter on the target's own responses to given prompts."""
