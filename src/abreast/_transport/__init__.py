"""How tensors reach other processes: shared memory, or the collective link of `torch.distributed`."""
