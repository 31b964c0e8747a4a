"""Plumbing that knows nothing of models: errors, progress, files and processes."""
