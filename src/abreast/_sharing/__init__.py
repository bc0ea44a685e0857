"""Sharing tensors between the user's own processes."""
