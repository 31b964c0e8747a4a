"""The task of monocular depth estimation, for graphport."""

from graphport_depth_estimation._description import Depth, DepthEstimator

__all__ = ["Depth", "DepthEstimator"]
