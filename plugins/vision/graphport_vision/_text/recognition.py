"""Planning, reading and verifying a model that reads a word or a line."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from graphport.plugin import Tensors
from graphport_vision import _snippets as snippets
from graphport_vision._adapter import TIE, MapsAdapter, Predict
from graphport_vision._description import Array, leeway_of
from graphport_vision._drawing import Pen, colour_of
from graphport_vision._preprocess import make_sample
from graphport_vision._text import metrics
from graphport_vision._text.description import CHARACTER_SCORES, Text, TextRecogniser

_SCORE_TOLERANCE = 1e-3
_LINE = """\
w = min(max(np.ceil({height} / h * w), {least}), {most})
h, w = {height}, round(w / {multiple}) * {multiple}
"""


class RecognitionAdapter(MapsAdapter[TextRecogniser]):
    maps = (CHARACTER_SCORES,)
    described = TextRecogniser

    def snippet(self) -> str | None:
        line = self.model.line_width
        rule, sizes = self.model.preprocess, self.model.size
        if not (line and sizes):
            return None
        most, widths = line.most or "np.inf", sizes.width
        steps = _LINE.format(
            height=rule.size[0], least=line.least, most=most, multiple=line.multiple
        )
        if not line.padded:
            steps += f"w = min(max(w, {widths.low}), {widths.high or 'np.inf'})\n"
        if rule.color_order == "grey":
            steps += "image = np.dstack([cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)] * 3)\n"
        steps += "pixels = cv2.resize(image, (w, h))\n"
        if line.padded:
            steps += f"pixels = np.pad(pixels, ((0, 0), (0, {widths.low} - w), (0, 0)))\n"
        return snippets.READ + steps + snippets.as_input(self.model)

    def interpret(self, outputs: Tensors, sample: Tensors) -> Text:
        model, scores = self.model, outputs[CHARACTER_SCORES][0]
        best = scores.argmax(1)
        taken = ~np.isin(best, model.skipped)
        if model.merges_repeats:
            taken &= np.diff(best, prepend=-1) != 0
        taken &= np.cumsum(taken & (best == model.end)) == 0
        return Text("".join(model.characters[each] for each in best[taken]), scores.max(1)[taken])

    def record(self, result: Text, maps: Tensors, sample: Tensors) -> Mapping[str, Array]:
        second, first = np.sort(maps[CHARACTER_SCORES][0], 1)[:, -2:].T
        return {
            "text": np.array(list(map(ord, result.text)), np.int32),
            "scores": result.scores,
            "tied": np.array((first - second).min() <= TIE * leeway_of(sample) * first.max()),
        }

    def compare(
        self, step: str, expected: Tensors, actual: Tensors, sample: Tensors
    ) -> tuple[int, str | None]:
        wanted, given = ("".join(map(chr, side["text"])) for side in (expected, actual))
        if wanted == given and np.allclose(
            expected["scores"], actual["scores"], 0, _SCORE_TOLERANCE * leeway_of(sample)
        ):
            return len(wanted), None
        if expected["tied"]:
            return 0, None
        how = (
            f"and the source {wanted!r}" if wanted != given else "with other scores than the source"
        )
        return 0, f"the model reads {given!r}, {how}"

    def recorded_result(self, record: Tensors) -> Text:
        return Text("".join(map(chr, record["text"])), record["scores"])

    def draw(self, picture: Image.Image, result: Text) -> None:
        Pen(picture).caption(0, 0, result.lines()[0], colour_of(0))

    def annotated(self, folder: Path, annotations: Path) -> Sequence[Path]:
        return list(metrics.read_labels(folder, annotations, "text"))

    def score(self, predict: Predict, images: Path, annotations: Path) -> Mapping[str, float | int]:
        return metrics.score_words(predict, images, annotations)

    def _sample(self, image: Array, size: tuple[int, int] | None) -> Tensors:
        """The image's own width, or else the nearest that the graph takes."""
        rule, sizes, height = self.model.line_width, self.model.size, self.model.preprocess.size[0]
        if rule is None or sizes is None or (size and not rule.padded):
            return super()._sample(image, size)
        width = max(math.ceil(height / image.shape[0] * image.shape[1]), rule.least)
        width = round(min(width, rule.most or width) / rule.multiple) * rule.multiple
        if rule.padded:
            sample = make_sample(image, self.model.preprocess, (height, width))
            spare = ((0, 0), (0, sizes.width.low - width), (0, 0))
            return {**sample, "pixels": np.pad(sample["pixels"], spare)}
        sample = make_sample(image, self.model.preprocess, (height, sizes.width.clamp(width)))
        return {**sample, "own_size": np.array(sizes.width.clamp(width) == width)}
