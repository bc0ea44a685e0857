"""Flattens nested arguments and outputs, finds their rows, and scatters and gathers them."""
