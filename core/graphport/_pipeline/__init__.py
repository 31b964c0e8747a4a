"""The one pipeline, from a source to a bundle. Start reading at ``convert`` and ``run``."""
