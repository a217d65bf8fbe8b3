"""Which GPUs there are, and which cell holds them."""
