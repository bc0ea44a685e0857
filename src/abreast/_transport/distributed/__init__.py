"""This transport serves GPUs and clusters, through private process groups of `torch.distributed`."""
