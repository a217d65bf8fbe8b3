"""Writes a first matrix for a repository, for `dlc-matrix init`. Start reading at `survey.py`, then `versions.py`."""
