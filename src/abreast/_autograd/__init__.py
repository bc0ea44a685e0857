"""This package puts a split call into the user's autograd graph, so that `backward()` reaches the replicas."""
