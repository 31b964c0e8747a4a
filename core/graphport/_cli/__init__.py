"""The command line's shell. Every command but the conversion itself comes from a plugin."""
