"""What every replica runs, in the caller and in the workers alike."""
