"""The networks and methods in plain PyTorch: the tests' oracle and the benchmarks' baseline."""
