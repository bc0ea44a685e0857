"""On the caller's side, a replica group runs the passes of one model, and its manager keeps it up to date."""
