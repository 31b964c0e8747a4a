"""Finding text in an image, and reading a line of it."""
