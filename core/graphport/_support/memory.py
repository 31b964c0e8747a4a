"""Giving freed memory back to the system."""

import ctypes
import sys


def release_memory() -> None:
    """glibc keeps freed blocks for later, and those of weights seldom fit what comes next."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
