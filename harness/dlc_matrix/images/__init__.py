"""Turns a locked cell into a layered image or a virtual environment."""
