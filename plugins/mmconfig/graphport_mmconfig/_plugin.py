"""The entry point. This plugin has no records: it is a library for the loaders of others."""

GRAPHPORT_API = 1
