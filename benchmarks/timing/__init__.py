"""The timing table: the paper's loop, tuned PyTorch and our step, side by side."""
