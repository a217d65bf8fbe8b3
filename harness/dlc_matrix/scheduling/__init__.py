"""Decides when and where cells run: their order, their shards and their GPUs."""
