"""Each part of the benchmark is a function that takes the options, measures and prints its tables."""
