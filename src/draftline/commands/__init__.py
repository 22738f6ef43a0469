"""The bodies of the commands, which the command line and the Python API share."""
