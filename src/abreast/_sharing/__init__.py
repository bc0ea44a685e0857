"""Lets the user share tensors between their own processes."""
