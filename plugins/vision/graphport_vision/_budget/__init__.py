"""What reduced precision has cost, for each task."""
