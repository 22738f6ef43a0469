"""The live page and the Prometheus metrics. They read a run's folder and never write to it."""
