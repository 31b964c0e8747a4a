"""Declares the calibration formats."""

from graphport.plugin import CalibrationFormat

FORMATS: tuple[CalibrationFormat, ...] = ()
