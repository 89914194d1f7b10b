"""Objectives, the fused probing step and the attacks."""
