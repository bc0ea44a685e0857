"""The transport for GPUs and clusters, through private process groups of `torch.distributed`."""
