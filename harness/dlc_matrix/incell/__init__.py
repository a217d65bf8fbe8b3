"""Code that runs inside a cell. It must work on Python 3.6 with only the standard library and pytest's dependencies."""
