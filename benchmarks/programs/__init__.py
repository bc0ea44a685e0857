"""Each of these programs measures in a process of its own, which imports torch, and prints its figures as JSON."""
