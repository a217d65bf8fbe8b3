"""From pinned packages to a layered image."""
