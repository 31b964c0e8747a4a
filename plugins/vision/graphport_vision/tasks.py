"""For plugins that add a task on images: the base adapters and meter, and the plan.

Importing this loads numpy and OpenCV, so a plugin's entry point should not.
"""

from graphport_vision._adapter import ImageAdapter, MapsAdapter, Predict
from graphport_vision._description import leeway_of
from graphport_vision._files import paired_images
from graphport_vision._metrics import ImageMeter, relative_change
from graphport_vision._plan import plan_images
from graphport_vision._preprocess import to_original

__all__ = [
    "ImageAdapter",
    "ImageMeter",
    "MapsAdapter",
    "Predict",
    "leeway_of",
    "paired_images",
    "plan_images",
    "relative_change",
    "to_original",
]
