"""Turns a cell's events into its result, and stores that result."""
