"""Where and how compiled code runs, and how its results reach the disk."""
