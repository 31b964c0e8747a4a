"""For plugins that add a task on images: the base adapters, and the plan.

Importing this loads numpy and OpenCV, so a plugin's entry point should not.
"""

from graphport_vision._adapter import ImageAdapter, MapsAdapter, Predict
from graphport_vision._description import leeway_of
from graphport_vision._plan import plan_images
from graphport_vision._preprocess import to_original

__all__ = ["ImageAdapter", "MapsAdapter", "Predict", "leeway_of", "plan_images", "to_original"]
