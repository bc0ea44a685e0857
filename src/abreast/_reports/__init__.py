"""`check` and `profile` look at a model, on copies of it."""
