"""For a model whose task and pre-processing the user names: a module, or an ONNX file."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any, cast

from pydantic import ValidationError, field_validator

from graphport.plugin import Options, RequestError, Task, TensorSpec, find_record, option
from graphport_vision._description import ImageModel

_SMALLEST_SIDE = 32
_PER_CHANNEL = ("mean", "std", "pad_value")
_EXAMPLE = "An example is: size=224x224 mean=124,116,104 std=58,57,57 resize=stretch."


class TaskOptions(Options):
    """Owns the flags that say what a module or an ONNX file does with images."""

    topic = "inputs"

    task: str | None = option(
        None,
        "What an ONNX file or a module does with images, such as detection or classification.",
        metavar="NAME",
    )
    preprocess: tuple[str, ...] = option(
        (),
        "Its pre-processing: mean and std from 0 to 255, size, resize, color_order, and other "
        "keys of the manifest's description.preprocess.",
        metavar="KEY=VALUE",
    )
    task_settings: tuple[str, ...] = option(
        (), "Further keys of its description, such as activation=sigmoid.", metavar="KEY=VALUE"
    )

    @field_validator("preprocess", "task_settings", mode="before")
    @classmethod
    def _as_pairs(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return [f"{key}={json.dumps(value, default=_plain)}" for key, value in given.items()]
        if not (isinstance(given, list | tuple) and all("=" in str(each) for each in given)):
            raise ValueError("give KEY=VALUE")
        return given

    @property
    def stated(self) -> dict[str, Any]:
        """The keys of ``Preprocess`` that were given."""
        given = _values(self.preprocess)
        for key in given.keys() & _PER_CHANNEL:
            values = given[key] if isinstance(given[key], list) else [given[key]]
            given[key] = values * 3 if len(values) == 1 else values
        deviations = given.get("std")
        if deviations and all(isinstance(n, float) and 0 < n < 1 for n in deviations):
            raise RequestError(
                f"preprocess has the std {deviations}, which is for pixels from 0 to 1.",
                "Multiply mean and std by 255.",
            )
        return given | ({"size": _sides(given["size"])} if "size" in given else {})

    def description_class(self) -> type[ImageModel]:
        """The description of the named task, if a plain network can have that task."""
        assert self.task
        for kind in map(resolve_name, find_record(Task, self.task).described_by):
            if issubclass(kind, ImageModel) and kind.module_outputs:
                return cast("type[ImageModel]", kind)
        raise RequestError(
            f"A plain module or ONNX file cannot be given the task {self.task}.",
            "Convert it with a loader that describes such models, or leave task out.",
        )

    def classes_in(self, shapes: Sequence[Sequence[int]]) -> int:
        """The length of the axis "classes", or 0. Outputs that do not fit the task are refused.

        Args:
            shapes: Of the network's outputs, in order.
        """
        specs = self.description_class().module_outputs
        if len(shapes) != len(specs) or not all(map(_fits, specs, shapes)):
            wanted = ", and ".join(
                f"{s.meaning or s.name} [{', '.join(map(str, s.shape))}]" for s in specs
            )
            raise RequestError(
                f"For {self.task} the model must return {wanted}. "
                f"It returns {list(map(list, shapes))}.",
                "Wrap it in a module that does, or leave task out.",
            )
        pairs = zip(specs, shapes, strict=True)
        axes = {axis: n for spec, shape in pairs for axis, n in zip(spec.shape, shape, strict=True)}
        return axes.get("classes", 0)

    def describe(
        self, kind: type[ImageModel], preprocess: Mapping[str, Any], keys: Mapping[str, Any]
    ) -> ImageModel:
        """The description, in which what the user has stated goes before the rest.

        Args:
            kind: Its class.
            preprocess: What else is known of the pre-processing, with the size.
            keys: What else is known of the other keys.
        """
        rule = {"resize": "stretch", "color_order": "RGB", **preprocess, **self.stated}
        values = {"preprocess": rule, "size_rule": {"smallest": min(_SMALLEST_SIDE, *rule["size"])}}
        try:
            return kind.model_validate({**values, **keys, **_values(self.task_settings)})
        except ValidationError as error:
            first = error.errors()[0]
            raise RequestError(
                f"{'.'.join(map(str, first['loc']))} cannot be used: {first['msg']}.",
                f"The `schema` command lists the keys. {_EXAMPLE}",
            ) from error


def _plain(value: Any) -> Any:
    return (
        value.tolist() if hasattr(value, "tolist") else getattr(value, "as_json", value.__str__)()
    )


def _values(pairs: Sequence[str]) -> dict[str, Any]:
    parts = (pair.partition("=") for pair in pairs)
    return {key.strip().replace("-", "_"): _value(text.strip()) for key, _, text in parts}


def _value(text: str) -> Any:
    """JSON, numbers as people list them, or else the text itself."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError):
        numbers = [float(each) for each in re.split(r"[\s,xX]+", text.strip("()[], "))]
        return [int(each) if each.is_integer() else each for each in numbers]
    return text.upper() if text in ("rgb", "bgr") else text


def _fits(spec: TensorSpec, shape: Sequence[int]) -> bool:
    pairs = zip(spec.shape, shape, strict=False)
    return len(shape) == len(spec.shape) and all(isinstance(a, str) or a == b for a, b in pairs)


def _sides(size: Any) -> tuple[int, ...]:
    sides = tuple(size) if isinstance(size, list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise RequestError(f"preprocess cannot have the size {size!r}.", "Give height and width.")
    return sides
