"""The work of each command, which the command line and the Python API both call."""
