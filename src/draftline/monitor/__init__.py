"""Shows runs to people: the status, runs side by side, and the live page. It never writes to a run's folder."""
