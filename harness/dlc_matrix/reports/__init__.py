"""Writes a run's reports in each format, and loads them again."""
