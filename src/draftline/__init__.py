"""Trains DFlash drafters. `draftline.api` is the Python interface, and every other module is internal."""

__version__ = "0.1.0"
