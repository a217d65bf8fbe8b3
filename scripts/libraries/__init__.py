"""Takes real libraries from `init` to `run`, and compares every outcome with plain pytest."""
