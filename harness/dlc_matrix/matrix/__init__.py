"""Turns matrix.toml into cells. It does no I/O, so the caller passes in functions that look up versions."""
