"""What a loader needs to describe an upscaler, and the result that its predictor returns."""

from graphport_vision._super_resolution.description import Upscaled, Upscaler, UpscalerTrace

__all__ = ["Upscaled", "Upscaler", "UpscalerTrace"]
