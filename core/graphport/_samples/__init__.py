"""The user's own inputs as calibration samples: choosing, streaming, storing and reading them."""

from graphport._samples.gather import Samples, gather, user_inputs

__all__ = ["Samples", "gather", "user_inputs"]
