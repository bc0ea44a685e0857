"""Diverts a model's calls, lists its layers, and pickles it for `rowwise` and for parcels."""
