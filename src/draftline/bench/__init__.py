"""The target in real vLLM, as users will meet it: served with a drafter, and timed beside its baselines."""
