"""Operating-system plumbing: files and locks, child processes, logs, threads, and what the machine offers."""
