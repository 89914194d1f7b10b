"""Both papers' tables and figures, and the comparison of every method."""
