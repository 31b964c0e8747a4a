"""The one pipeline, from a source to a bundle."""
