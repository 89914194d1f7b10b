"""Timings beside PyTorch, and the papers' tables. Each runs as `python -m benchmarks.NAME`."""
