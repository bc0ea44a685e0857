"""A transport moves tensors between the caller and its workers. `interface.py` says what both kinds can do."""
