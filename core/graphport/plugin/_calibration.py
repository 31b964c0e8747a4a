"""Calibration samples, and the formats that hold them."""

from __future__ import annotations

from dataclasses import dataclass

from graphport.plugin._options import Options
from graphport.plugin._records import Record

__all__ = ["CalibrationFormat"]


class SampleOptions(Options):
    """The core's own options for choosing calibration samples."""


@dataclass(frozen=True, kw_only=True)
class CalibrationFormat(Record):
    """A layout of calibration samples on the disk."""
