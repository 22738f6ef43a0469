"""Helpers for the operating system: files and locks, child processes, logs, threads and the machine's resources."""
