"""mmocr's models."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path, PureWindowsPath
from typing import Any

from graphport.plugin import RequestError, deferred, depends_on, note
from graphport_openmmlab._parts import Built, Parts, require_known

_MODELS = {"SingleStageTextDetector": "detectors", "EncoderDecoderRecognizer": "recognisers"}


def describe_text(built: Built) -> Parts:
    if hasattr(built.model, "wrapped_model"):
        require_known(built.model, "adapt_predictions", ["MMDetWrapper"])
        module = "instances"
    else:
        module = _MODELS[require_known(built.model, "predict", _MODELS)]
    parts: Parts = deferred(f"{__name__}.{module}:describe")(built)
    return parts


def adjust_settings(settings: Any, folder: Path | None) -> Any:
    """Find the dictionary here, which a config names by a path on the training machine."""
    if not isinstance(settings, dict):
        return settings
    return {
        key: str(_dictionary(str(each), folder))
        if key == "dict_file"
        else adjust_settings(each, folder)
        for key, each in settings.items()
    }


def _dictionary(written: str, folder: Path | None) -> Path:
    name, spec = PureWindowsPath(written).name, find_spec("mmocr")
    assert spec
    assert spec.origin
    stock = Path(spec.origin).parent / ".mim" / "dicts" / name
    places = [Path(written), *([folder / written, folder / name] if folder else [])]
    # Only a file from mmocr's own folder is known to have mmocr's order of characters.
    places += [stock] * (PureWindowsPath(written).parent.name == "dicts")
    for place in places:
        depends_on(place)
        if place.is_file():
            if not Path(written).is_file():
                note(f"There is no {written}, so the dictionary is {place}.")
            return place
    raise RequestError(
        f"The model's dictionary, {written}, does not exist.",
        "Set model.decoder.dictionary.dict_file=FILE in the config, or with --cfg-options.",
    )
