"""Sharded tensors, which hold one replica's rows while they report the whole batch's shape.

Every other tensor in a replica is replicated: all replicas have the same values in it. The gradient of a replicated
tensor is partial, which means that the replicas' gradients add up to the plain model's.

`tracker.py` is the place to start reading.
"""
