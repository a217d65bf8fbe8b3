"""Runs each cell in its image with Apptainer, as an ordinary user. `runtime.py` is the place to start reading."""
