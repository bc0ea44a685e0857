"""Every replica runs this code, in the caller and in the workers alike. `replica.py` is the place to start."""
