"""With `devices=None`, this package chooses how many replicas each kind of call gets."""
