"""What a loader needs to describe a text model, and the results that its predictors return."""

from graphport_vision._text.description import LineWidth, Outlining, TextDetector, TextRecogniser
from graphport_vision._text.result import Text, TextRegions

__all__ = ["LineWidth", "Outlining", "Text", "TextDetector", "TextRecogniser", "TextRegions"]
