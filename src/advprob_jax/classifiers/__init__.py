"""Frozen networks: their definitions, fast convolutions, loading and training."""
