"""Published facts about frameworks, base images, GPUs and DLCs. It holds data files and pure functions only."""
