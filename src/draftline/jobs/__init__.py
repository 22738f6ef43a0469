"""A job is a config in which every default has been resolved against the target and the machine."""
