"""From a cell's events to its verdict, and the stored form of that."""
