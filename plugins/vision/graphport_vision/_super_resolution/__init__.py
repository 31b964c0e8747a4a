"""The super-resolution task."""
