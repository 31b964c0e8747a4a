"""The commands that use a bundle: ``run``, ``verify`` and ``eval``."""
