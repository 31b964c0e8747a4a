"""Filling in the templates of one language, with a backend's own in front of them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from markupsafe import Markup

from graphport.plugin import Library, OpenBundle, RequestError
from graphport_client._formulas import camel_case, translate
from graphport_client._literals import literal
from graphport_vision import Admission, Detector, ImageModel
from graphport_vision.tasks import ImageAdapter

#: Those whose clients go all the way to the results.
TASKS = ("detection", "classification", "segmentation")
#: In a backend's snippet, what comes before this line is run once.
_FOR_EACH_INPUT = re.compile(r"^# For each input:\n", re.MULTILINE)
_OWN, _SETTINGS = Path(__file__).with_name("templates"), "_backend.j2"


def render(
    opened: OpenBundle, language: str, of_backend: Path | None = None, **more: Any
) -> dict[str, Path | bytes]:
    """Each file of the language's folders, but for the parts whose names start with "_"."""
    roots = [of_backend, _OWN] if of_backend else [_OWN]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(roots),
        # A value is printed as a literal, unless a template or a macro has made it as code.
        autoescape=True,
        finalize=lambda v: v if isinstance(v, Markup) else Markup(literal(v, language)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["formulas"] = lambda code, *names: Markup(translate(code, language, *names))
    environment.filters["camel_case"] = lambda name: Markup(camel_case(name))
    environment.globals |= _variables(opened) | more | {"language": language, "refuse": _refuse}
    environment.globals["backend"] = settings = _usual_settings(opened)
    if of_backend and (of_backend / _SETTINGS).is_file():
        settings |= vars(environment.get_template(_SETTINGS).module)
    files: dict[str, Path | bytes] = {}
    for path in (path for root in roots[::-1] for path in sorted(root.glob(f"{language}/[!_]*"))):
        if path.suffix != ".j2":
            files[path.name] = path
        elif text := environment.get_template(f"{language}/{path.name}").render().strip():
            blank_lines = "\n" * (3 if path.stem.endswith(".py") else 2)
            files[path.stem] = re.sub(f"{blank_lines}+", blank_lines, f"{text}\n").encode()
    return files


def _usual_settings(opened: OpenBundle) -> dict[str, Any]:
    """What a backend can set in its own file. The manual on backends describes them."""
    records = opened.registry.owner(opened.targets[0].backend).records
    libraries = [each.distributions[0] for each in records if isinstance(each, Library)]
    return {"requirements": libraries, "takes_images": False, "build_advice": ""}


def _refuse(cause: str, fix: str) -> NoReturn:
    raise RequestError(cause, fix)


def _variables(opened: OpenBundle) -> dict[str, Any]:
    manifest, target, adapter = opened.bundle.manifest, opened.targets[0], opened.adapter
    *loading, running = _FOR_EACH_INPUT.split(target.backend.snippet or "", maxsplit=1)
    variables = {
        "manifest": manifest,
        "task": manifest.task if manifest.task in TASKS else None,
        "inputs": [spec.name for spec in manifest.inputs],
        "outputs": [spec.name for spec in manifest.outputs],
        "batch": manifest.batch.low if manifest.batch else 1,
        "built": target.artifact.built,
        "loading": Markup("".join(loading).strip()),
        "running": Markup(running.strip()),
        "preparing": Markup((adapter.snippet() or "").strip()),
        "item_name": adapter.item_name,
        "model": None,
        "masks": None,
    }
    return variables | (
        _image_variables(adapter.model) if isinstance(adapter, ImageAdapter) else {}
    )


def _image_variables(model: ImageModel) -> dict[str, Any]:
    rule = model.preprocess
    rgb = (
        model.pixel_format == "planar-rgb" if model.embed_preprocess else rule.color_order == "RGB"
    )
    variables = {
        "model": model,
        "rule": rule,
        # The colour order of the graph's input, and the padding in that order.
        "rgb": rgb,
        "padding": rule.pad_value[:: 1 if rgb == (rule.color_order == "RGB") else -1],
        "takes_bytes": model.embed_preprocess and model.pixel_format == "bytes",
    }
    if isinstance(model, Detector):
        variables |= {"decoding": model.decoding, "selection": model.selection}
        variables |= {"admission": model.selection.admission or Admission()}
        variables |= {"masks": model.decoding.masks}
    return variables
