"""What runs only in the user's process: the engine, the records of the model and the autograd node."""
