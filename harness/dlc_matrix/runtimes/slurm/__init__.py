"""Runs each cell as a Slurm batch job. `session.py` is the place to start reading."""
