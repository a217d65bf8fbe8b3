"""Runs inside the cell: Python 3.6, with only the standard library, pytest and what pytest needs."""
