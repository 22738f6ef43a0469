"""Trains drafters for speculative decoding. `draftline.api` is the Python interface, and the rest is internal."""

from draftline import deprecated

__version__ = "0.1.0"

deprecated.install()
