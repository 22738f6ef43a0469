"""A run's life as a process: detaching it, guarding it, stopping it, and telling Docker what it needs."""
