"""Serves the live page and the Prometheus metrics. Both read a run's folder and never write to it."""
