"""Analyses a run's results: causes of failures, the versions responsible, gates, and changes since earlier runs."""
