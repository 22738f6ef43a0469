"""Trains DFlash drafters. The public interface is the command line, the config and a run's folder."""

__version__ = "0.1.0"
