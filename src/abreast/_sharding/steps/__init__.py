"""A step is a way to run a call. It is made once for a kind of call, and then given the tracker and each call."""
