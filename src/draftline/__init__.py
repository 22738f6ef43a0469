"""Trains drafters for speculative decoding. `draftline.api` is the Python interface, and the rest is internal."""

__version__ = "0.1.0"
