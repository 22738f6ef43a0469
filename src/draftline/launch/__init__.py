"""The launcher runs a job's stages, starts their processes, and supervises them."""
