"""From a folder or a name on the hub to a model. Its architecture's name says what it does."""

from __future__ import annotations

from typing import Any

from graphport.plugin import Check, Model, Request, RequestError, Source
from graphport_transformers import _dense, _detectors, _owlvit, _positions, _pretrained
from graphport_vision import RuntimeTextOptions, TextOptions

_DENSE = {
    "ForImageClassification": _dense.classifier,
    "ForImageClassificationWithTeacher": _dense.classifier,
    "ForSemanticSegmentation": _dense.segmenter,
    "ForDepthEstimation": _dense.depth_estimator,
}
_WITH_TEXT_TOWER = ("CLIPModel", "SiglipModel")
#: They need prompts or further inputs, or are pre-processed in ways of their own.
_OTHER_DETECTORS = ("Owlv2", "GroundingDino", "MMGroundingDino", "OmDetTurbo")


def load(source: Source, request: Request) -> Model:
    files, path, config = _pretrained.read_config(source)
    kind = _pretrained.network_class(config, path)
    describe = _describer(kind, request, source)
    model = _pretrained.load(source, kind, files, path, config)
    parts = describe(model)
    if not parts["description"].preprocess.varying:
        _positions.compute_once(model.network)
    return Model(
        name=source.path.resolve().name
        if source.path
        else source.text.partition("@")[0].split("/")[-1],
        framework="torch",
        files=model.read,
        checks=(Check(name="weights", status="passed", detail=model.loaded),),
        **parts | {"description": parts["description"].as_json()},
    )


def _describer(kind: Any, request: Request, source: Source) -> Any:
    name = kind.__name__
    if name == "OwlViTForObjectDetection":
        return lambda model: _owlvit.detector(model, request)
    if any(request.read(each).model_fields_set for each in (TextOptions, RuntimeTextOptions)):
        raise RequestError(f"{source.text} is a {name}, which takes no texts.", "Leave them out.")
    if name.endswith("ForObjectDetection") and not name.startswith(_OTHER_DETECTORS):
        return lambda model: _detectors.detector(model, request)
    if name == "ViTMAEModel":
        raise RequestError(
            f"{source.text} is a {name}, which hides random patches of each image.",
            "Load its weights with ViTModel.from_pretrained, save that model, and convert it.",
        )
    encodes = (
        name.endswith(("Model", "ModelWithProjection")) and kind.main_input_name == "pixel_values"
    )
    if name in _WITH_TEXT_TOWER or (encodes and "Decoder" not in name and "Detr" not in name):
        return _dense.embedder
    for ending, describe in _DENSE.items():
        if name.endswith(ending):
            return describe
    raise RequestError(
        f"{source.text} is a {name}. From transformers, graphport converts classifiers, DETR's "
        "family, OWL-ViT, semantic segmenters, depth estimators and image encoders.",
        "Load it in Python, and give the module to graphport.convert(module, example_inputs=...).",
    )
