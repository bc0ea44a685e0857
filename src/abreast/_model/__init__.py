"""This package copies a model around other tensors, notices when it changes, and diverts its calls."""
