"""Serves a target with its drafter in vLLM, and measures how fast that is."""
