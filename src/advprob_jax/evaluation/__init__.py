"""Metrics, sweeps, plots and the report."""
