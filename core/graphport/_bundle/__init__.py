"""The bundle: its manifest, its files, and how it gets onto the disk."""
