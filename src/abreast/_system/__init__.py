"""Deals with the operating system: cores, threads, memory, signals and waits."""
