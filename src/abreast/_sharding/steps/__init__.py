"""The ways to run a call. Each is made once for a kind of call, and then called with the tracker and the call."""
