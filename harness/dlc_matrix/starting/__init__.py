"""A first matrix for a repository that has none."""
