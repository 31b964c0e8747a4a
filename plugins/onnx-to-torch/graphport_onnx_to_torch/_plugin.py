"""The entry point. This plugin has no records: it is a library for the backends of others."""

GRAPHPORT_API = 1
