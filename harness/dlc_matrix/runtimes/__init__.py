"""The runtimes, each of which takes the code under test, runs one cell and returns its results."""
