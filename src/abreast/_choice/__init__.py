"""The choice of how many replicas a call gets with `devices=None`. It runs none of the user's code."""
