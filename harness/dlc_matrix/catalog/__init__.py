"""What exists: framework builds and base images. Data files and pure functions."""
