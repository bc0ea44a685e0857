"""How tensors reach other processes: shared memory."""
