"""Ways to run one cell: source in, results out."""
