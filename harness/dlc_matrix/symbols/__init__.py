"""Finds the releases of a package that have a name or keyword, by reading their source without running it."""
