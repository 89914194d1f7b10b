"""Statistics, measurements, heads and methods, and the detector that joins them."""
