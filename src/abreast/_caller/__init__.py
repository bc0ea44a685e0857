"""What runs only in the user's process: the plan, its rehearsal and the autograd node."""
