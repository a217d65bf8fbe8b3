"""From a cell to pinned packages."""
