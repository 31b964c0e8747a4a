"""Models with one output: classifiers, segmenters, depth estimators and image encoders."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import interpolate

from graphport_depth_estimation import Depth, DepthEstimator
from graphport_image_embedding import Embedder, Embedding
from graphport_torch import patched, reference_mode
from graphport_transformers._pretrained import Pretrained
from graphport_transformers._processors import Pixels, processing
from graphport_vision import (
    Canvas,
    Classifier,
    ClassifierTrace,
    MapsTrace,
    Segmenter,
    SegmenterTrace,
)


class _Network(nn.Module):
    def __init__(self, model: Any, output: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self._output = model, output

    def forward(self, images: Tensor) -> Tensor:
        return self._output(self.model, images)


def _logits(model: Any, images: Tensor) -> Any:
    return model(pixel_values=images).logits


def classifier(model: Pretrained) -> dict[str, Any]:
    prepare, config = processing(model), model.network.config
    several = config.problem_type == "multi_label_classification" or config.num_labels == 1

    @reference_mode()
    def trace(image: Pixels, canvas: Canvas) -> ClassifierTrace:
        inputs = prepare(image, canvas)
        logits = model.network(**inputs).logits
        scores = logits.sigmoid() if several else logits.softmax(1)
        return ClassifierTrace(inputs["pixel_values"].numpy(), logits.numpy(), scores.numpy())

    activation: Any = "sigmoid" if several else "softmax"
    return {
        "task": "classification",
        "network": _Network(model.network, _logits),
        "outputs": ("logits",),
        "description": Classifier(
            preprocess=prepare.rule, size_rule=prepare.sizes, activation=activation
        ),
        "reference": trace,
        "labels": model.labels,
    }


def segmenter(model: Pretrained) -> dict[str, Any]:
    prepare = processing(model)

    @reference_mode()
    def trace(image: Pixels, canvas: Canvas) -> SegmenterTrace:
        inputs = prepare(image, canvas)
        scores = interpolate(model.network(**inputs).logits, canvas.size, mode="bilinear")
        outputs, sizes = SimpleNamespace(logits=scores), [image.shape[:2]]
        if len(model.labels) == 1:  # it is trained with a sigmoid, and its argmax would be 0
            mask = interpolate(scores, sizes[0], mode="bilinear")[0, 0] > 0
        else:
            (mask,) = model.processor.post_process_semantic_segmentation(outputs, sizes)
        return SegmenterTrace(inputs["pixel_values"].numpy(), scores.numpy(), mask.int().numpy())

    keys, count = Segmenter.for_module(len(model.labels))
    reduces = bool(getattr(model.processor, "do_reduce_labels", False))
    return {
        "task": "segmentation",
        "network": _Network(model.network, _logits),
        "outputs": ("logits",),
        "description": Segmenter(
            preprocess=prepare.rule, size_rule=prepare.sizes, reduce_zero_label=reduces, **keys
        ),
        "reference": trace,
        "labels": ("background", *model.labels)[-count:],
    }


def _depth(model: Any, images: Tensor) -> Any:
    """Depth Anything's head calls ``int`` on the size, which would fix that in the graph."""
    casts = {"int": lambda length: length} if model.config.model_type == "depth_anything" else {}
    with patched(vars(sys.modules[type(model).__module__]), casts):
        return model(pixel_values=images).predicted_depth


def depth_estimator(model: Pretrained) -> dict[str, Any]:
    prepare, kind = (
        processing(model),
        getattr(model.network.config, "depth_estimation_type", "relative"),
    )

    @reference_mode()
    def trace(image: Pixels, canvas: Canvas) -> MapsTrace:
        inputs = prepare(image, canvas)
        outputs = model.network(**inputs)
        (found,) = model.processor.post_process_depth_estimation(outputs, [image.shape[:2]])
        depth = Depth(found["predicted_depth"].reshape(image.shape[:2]).numpy(), kind)
        maps = {"depth": outputs.predicted_depth.numpy()}
        return MapsTrace(inputs["pixel_values"].numpy(), maps, depth)

    return {
        "task": "depth-estimation",
        "network": _Network(model.network, _depth),
        "outputs": ("depth",),
        "description": DepthEstimator(preprocess=prepare.rule, size_rule=prepare.sizes, kind=kind),
        "reference": trace,
    }


def _embedding(model: Any, images: Tensor) -> Any:
    """The projected or pooled features, or else the class token or the mean of a feature map."""
    outputs = getattr(model, "get_image_features", model)(pixel_values=images)
    pooled = outputs.get("image_embeds", outputs.get("pooler_output"))
    if pooled is not None:
        return pooled.flatten(1)
    hidden = outputs.last_hidden_state
    return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, 0]


def embedder(model: Pretrained) -> dict[str, Any]:
    prepare = processing(model)

    @reference_mode()
    def trace(image: Pixels, canvas: Canvas) -> MapsTrace:
        tensor = prepare(image, canvas)["pixel_values"]
        vectors = _embedding(model.network, tensor).numpy()
        return MapsTrace(tensor.numpy(), {"embedding": vectors}, Embedding(vectors[0]))

    return {
        "task": "image-embedding",
        "network": _Network(model.network, _embedding),
        "outputs": ("embedding",),
        "description": Embedder(preprocess=prepare.rule, size_rule=prepare.sizes),
        "reference": trace,
    }
