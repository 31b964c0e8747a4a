"""What this machine is, for timings and for what has been verified on it."""

from __future__ import annotations

import platform
import sys
from contextlib import suppress
from pathlib import Path


def cpu_name() -> str:
    return _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def cpu_features() -> str:
    return _field("/proc/cpuinfo", "flags") or _field("/proc/cpuinfo", "Features")


def peak_memory() -> int | None:
    """The most bytes that this process has held, where the system tells."""
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's getrusage starts from the peak of the parent.
    kilobytes = _field("/proc/self/status", "VmHWM").removesuffix(" kB")
    return int(kilobytes) * 1024 if kilobytes else None


def _field(file: str, name: str) -> str:
    with suppress(OSError), Path(file).open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return ""
