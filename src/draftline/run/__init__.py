"""A run: its resolved settings, its folder, and its processes."""
