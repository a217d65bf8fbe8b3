"""Reads what the code under test declares, as its own tools would."""
