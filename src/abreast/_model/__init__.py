"""Copying a model around other tensors, and noticing when it changes."""
