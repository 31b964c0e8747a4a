"""OWL-ViT, which finds what its prompts name."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn

from graphport.plugin import Conversion, Request, RequestError
from graphport_torch import reference_mode
from graphport_torch.queries import corners
from graphport_torch.texts import export_text_encoder
from graphport_transformers._detectors import defaults, placed, select
from graphport_transformers._pretrained import Pretrained
from graphport_transformers._processors import Pixels, processing
from graphport_vision import (
    Admission,
    Canvas,
    Decoding,
    Detector,
    DetectorTrace,
    Prompts,
    Rows,
    RuntimeTextOptions,
    Selection,
    SelectionOptions,
    SizeRule,
    TextOptions,
)
from graphport_vision.prompts import (
    coco_classes,
    read_features,
    read_texts,
    require_one_each,
    unit_length,
)

_FEATURES, _ENCODER, _MERGES = "texts/features.npy", "texts/encoder.onnx", "texts/merges.txt"
_MOST_DETECTIONS = 300


def detector(model: Pretrained, request: Request) -> dict[str, Any]:
    options, source = request.read(TextOptions), _Source(model)
    request.read(SelectionOptions).require_nms_free()
    names, features = _vocabulary(options, source)
    # Without prompts of the user's, a fixed model would be of little use.
    runtime = request.read(RuntimeTextOptions).runtime_texts or not options.model_fields_set
    prompts = Prompts(
        width=features.shape[1],
        features=_FEATURES,
        encoder=_ENCODER,
        merges=_MERGES,
        context=source.context,
    )
    description = Detector(
        preprocess=source.prepare.rule,
        size_rule=SizeRule(fixed=True),
        decoding=Decoding(rows=Rows(), classes=len(names), varying_classes=runtime),
        selection=Selection(
            score_threshold=defaults(model.processor)["threshold"],
            admission=Admission(best_class_only=True),
            iou_threshold=1,
            max_detections=_MOST_DETECTIONS,
        ),
        prompts=prompts if runtime else None,
    )
    assets: dict[str, Callable[[Path, Conversion], Any]] = {
        _FEATURES: lambda path, _: np.save(path, features),
        _ENCODER: source.export_encoder,
        _MERGES: lambda path, _: path.write_bytes(source.merges().encode()),
    }
    return {
        "task": "detection",
        "network": _Network(model.network, None if runtime else torch.tensor(features)[None]),
        "outputs": description.decoding.maps,
        "description": description,
        "reference": source if runtime else partial(source, features=features),
        "labels": names,
        "assets": assets if runtime else {},
    }


def _vocabulary(options: TextOptions, source: _Source) -> tuple[tuple[str, ...], NDArray[Any]]:
    texts = None if options.texts is None else read_texts(options.texts)
    if texts and texts.padded:
        raise RequestError("The texts end with a blank entry.", "Remove it.")
    if not (path := options.text_embeddings):
        names = texts.names if texts else coco_classes()
        return names, source.encode(names)
    features = unit_length(read_features(path, source.network.config.projection_dim), path)
    if texts:
        require_one_each(texts, len(features), str(path))
    return texts.names if texts else tuple(map(str, range(len(features)))), features


def _predict(model: Any, images: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and boxes, as in its ``forward``, which takes tokens and not their features."""
    grid, _ = model.image_embedder(images)
    cells = grid.flatten(1, 2)
    return model.class_predictor(cells, features)[0], model.box_predictor(cells, grid)


class _Network(nn.Module):
    def __init__(self, model: Any, features: Tensor | None) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("features", features)

    def forward(self, images: Tensor, features: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if features is None:
            features = self.get_buffer("features").expand(images.shape[0], -1, -1)
        logits, boxes = _predict(self.model, images, features)
        return corners(boxes, images), logits.sigmoid()


class _TextEncoder(nn.Module):
    """Later tokens cannot change earlier ones, so what follows a text's end needs no mask."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tower, self.projection = model.owlvit.text_model, model.owlvit.text_projection

    def forward(self, tokens: Tensor) -> Any:
        places = torch.ones_like(tokens[:1]).cumsum(1) - 1
        future = torch.where(places[:, None, None] > places[:, None, :, None], -torch.inf, 0.0)
        state = self.tower.embeddings(input_ids=tokens, position_ids=places)
        state = self.tower.encoder(inputs_embeds=state, attention_mask=future).last_hidden_state
        # The end token has the highest number, and a text's own is the first of them.
        end = tokens.float().argmax(1).reshape(-1, 1, 1).expand(-1, 1, state.shape[2])
        features = self.projection(self.tower.final_layer_norm(state.gather(1, end)[:, 0]))
        return features / features.square().sum(1, keepdim=True).sqrt()


class _Source:
    """The reference, with transformers' own tokenizer and text tower."""

    def __init__(self, model: Pretrained) -> None:
        self._model, self.network, self.prepare = model, model.network, processing(model)
        self.context: int = model.network.config.text_config.max_position_embeddings

    @reference_mode()
    def __call__(self, image: Pixels, canvas: Canvas, features: NDArray[Any]) -> DetectorTrace:
        tensor = self.prepare(image, canvas)["pixel_values"]
        logits, boxes = _predict(self.network, tensor, torch.tensor(features)[None])
        maps = {"row_boxes": placed(boxes, *canvas.size), "row_scores": logits.sigmoid()}
        outputs = SimpleNamespace(logits=logits, pred_boxes=boxes)
        return DetectorTrace(
            tensor.numpy(),
            {name: each.numpy() for name, each in maps.items()},
            partial(select, self._model.processor, outputs, image.shape[:2]),
        )

    @reference_mode()
    def encode(self, texts: Sequence[str]) -> Any:
        tokens = self._tokenizer(list(texts), padding=True, return_tensors="pt")
        lengths = tokens["attention_mask"].sum(1)
        if lengths.max() > self.context:
            raise RequestError(
                f"The text {texts[lengths.argmax()][:40]!r} is longer than the {self.context} "
                "tokens that the text encoder takes.",
                "Shorten it. Texts are separated by commas, or by lines in a file.",
            )
        features = self.network.owlvit.get_text_features(**tokens).pooler_output
        return nn.functional.normalize(features).numpy()

    def merges(self) -> str:
        pairs = json.loads(self._tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        return "".join(f"{line}\n" for line in ("#version: 0.2", *map(" ".join, pairs)))

    def export_encoder(self, path: Path, conversion: Conversion) -> None:
        export_text_encoder(_TextEncoder(self.network).eval(), path, conversion)

    @cached_property
    def _tokenizer(self) -> Any:
        files = self._model.files
        found = files.find("tokenizer.json", "vocab.json")
        if not found or (found.name == "vocab.json" and not files.find("merges.txt")):
            raise RequestError(
                f"{self._model.name} has no tokenizer.",
                "Save its processor into the same folder, or give --text-embeddings.",
            )
        return transformers.CLIPTokenizer.from_pretrained(found.parent, local_files_only=True)
