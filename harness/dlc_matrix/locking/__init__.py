"""Turns a cell into pinned packages, and stores them in matrix.lock. Start reading at `locker.py`."""
