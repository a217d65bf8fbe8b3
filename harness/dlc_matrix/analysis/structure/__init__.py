"""Diagnoses a log from its structure: tracebacks, installers' reports, and linkers' and loaders' errors."""
