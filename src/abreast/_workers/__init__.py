"""Starting, talking to and stopping worker processes."""
