"""Runs each cell as a Kubernetes Job. `session.py` is the place to start reading."""
