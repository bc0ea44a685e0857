"""A thin layer over torch itself: its private names, devices, settings, generators and storages."""
