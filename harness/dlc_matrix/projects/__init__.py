"""Reads the dependencies that the code under test declares, as its own tools would. Start at `declarations.py`."""
