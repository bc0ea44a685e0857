"""Sharded tensors, and the rules by which torch functions run on them.

A sharded tensor holds one replica's rows, and reports the whole batch's shape. Every other tensor in a replica is
replicated: all replicas have the same values in it. The gradient of a replicated tensor is partial, which means that
the replicas' gradients add up to the plain model's.

Start reading at `tracker.py`.
"""
