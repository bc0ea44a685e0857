"""The little that other libraries need. None of them is imported unless the user has done so."""
