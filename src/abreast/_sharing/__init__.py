"""This package lets the user share tensors between their own processes."""
