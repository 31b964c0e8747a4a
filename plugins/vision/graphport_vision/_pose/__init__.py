"""The pose tasks: top-down, on one box at a time, and one-stage."""
