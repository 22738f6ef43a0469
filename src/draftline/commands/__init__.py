"""Implements the commands. The command line and the Python API both call these modules."""
