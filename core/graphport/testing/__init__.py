"""A conformance suite for backends. It needs no download, no framework and no other plugin."""

from graphport.testing._suite import BackendSuite, check_backend

__all__ = ["BackendSuite", "check_backend"]
