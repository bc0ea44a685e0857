"""The drop-in for `torch.nn.DataParallel`, and the functions that it is made of."""
