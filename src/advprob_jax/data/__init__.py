"""Image sources, decoding and synthetic outliers."""
