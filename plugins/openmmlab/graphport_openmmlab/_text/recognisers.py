"""mmocr's recognisers."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from graphport.plugin import RequestError
from graphport_openmmlab._options import ResizeOptions
from graphport_openmmlab._parts import Built, Parts, require_known
from graphport_openmmlab._pipeline.steps import image_steps, kind_of
from graphport_openmmlab._text.sar import ShowAttendRead
from graphport_torch import altered, reference_mode
from graphport_vision import Canvas, MapsTrace, SizeRule
from graphport_vision.text import LineWidth, Text, TextRecogniser

_SCORES = "character_scores"
_WIDEST = 2048
_UNPADDED = ("CRNNDecoder", "ABIFuser", "NRTRDecoder", "SVTRDecoder")
_PADDED = ("ParallelSARDecoder", "SequentialSARDecoder")


def describe(built: Built) -> Parts:
    model, decoder = built.model, built.model.decoder
    kind = require_known(decoder, "forward_test", (*_UNPADDED, *_PADDED))
    readers = ("CTCPostProcessor", "AttentionPostprocessor")
    ctc = require_known(decoder.postprocessor, "get_single_prediction", readers) == readers[0]
    rule, dictionary = built.pipeline.preprocess, decoder.dictionary
    sizes: dict[str, Any] = {"size_rule": SizeRule(fixed=True)}
    steps = {kind_of(step): step for step in image_steps(built.config)}
    padded = "PadToWidth" in steps
    if padded and kind not in _PADDED:
        raise RequestError(
            f"The test pipeline pads the line, and {kind}'s masking of that is not supported.",
            "Stretch the image with Resize, as the stock configs of this model do.",
        )
    if "RescaleToHeight" in steps:
        sizes |= _line_sizes(steps["RescaleToHeight"], dynamic=kind == "CRNNDecoder", padded=padded)
    masked = padded and built.request.read(ResizeOptions).mask_padding
    recogniser = TextRecogniser(
        preprocess=rule,
        characters=tuple(dictionary.dict),
        merges_repeats=ctc,
        skipped=tuple(decoder.postprocessor.ignore_indexes),
        end=None if ctc else dictionary.end_idx,
        image_sizes=masked,
        **sizes,
    )
    return Parts(
        task="text-recognition",
        network=ShowAttendRead(model, rule.size[1]) if kind in _PADDED else _Network(model),
        outputs=(_SCORES,),
        description=recogniser.as_json(),
        reference=partial(_trace, built, masked),
        class_count=dictionary.num_classes,
        labels=recogniser.characters,
    )


def _line_sizes(step: dict[str, Any], *, dynamic: bool, padded: bool) -> dict[str, Any]:
    height = step["height"]
    line = LineWidth(
        least=step.get("min_width") or 0,
        most=step.get("max_width"),
        multiple=step.get("width_divisor", 1),
        padded=padded,
    )
    if not dynamic:
        return {"line_width": line}
    least = min(line.least or height, height)
    return {
        "line_width": line,
        "size_rule": SizeRule(height=height, smallest=least),
        "size": f"{height}x{line.least or height}..{height}x{line.most or _WIDEST}",
    }


def _scores(model: Any, encoder: Any, decoder: Any, images: Tensor, samples: Any) -> Tensor:
    features = model.extract_feat(images)
    scores: Tensor = decoder(features, encoder(features, samples) if encoder else None, samples)
    return scores


class _Network(nn.Module):
    """Without the masks of the padding, which mmocr makes image by image. There is none."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        encoder = getattr(self.model, "encoder", None)
        if type(encoder).__name__ == "SATRNEncoder":
            layers = [partial(_unmasked, layer) for layer in self.model.encoder.layer_stack]
            encoder = altered(encoder, layer_stack=layers)
        elif encoder:
            encoder = altered(encoder, _get_mask=lambda *_: None)
        return _scores(self.model, encoder, self.model.decoder, images, [])


def _unmasked(layer: Any, tokens: Tensor, height: int, width: int, _: Tensor) -> Any:
    return layer(tokens, height, width, None)


@reference_mode()
def _trace(built: Built, masked: bool, image: NDArray[np.uint8], canvas: Canvas) -> MapsTrace:
    model, (tensor, samples) = built.model, built.pipeline.prepare(image, canvas)
    if not masked:
        samples[0].set_metainfo({"valid_ratio": 1.0})
    scores = _scores(model, getattr(model, "encoder", None), model.decoder, tensor, samples)
    found = model.decoder.postprocessor(scores, samples)[0].pred_text
    text = Text(found.item, np.array(found.score, np.float32))
    return MapsTrace(tensor.numpy(), {_SCORES: scores.numpy()}, text)
