"""Workers run the replicas. `pool.py` sends them jobs, and a launcher starts them here or on Ray."""
