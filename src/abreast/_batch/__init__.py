"""Flattening, splitting and joining nested values. Pure functions."""
