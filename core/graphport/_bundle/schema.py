"""The JSON Schema of ``manifest.json``, with the descriptions of the installed tasks."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Literal

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from graphport._bundle.manifest import FORMAT_VERSION, SEAL, Manifest
from graphport._registry import Registry
from graphport.plugin._records import Task

_MODE: Literal["serialization"] = "serialization"


class _Plain(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def manifest_schema(registry: Registry) -> dict[str, Any]:
    described = {task.name: list(map(_model, task.described_by)) for task in registry.all(Task)}
    models = dict.fromkeys([Manifest, *(each for group in described.values() for each in group)])
    references, whole = models_json_schema([(m, _MODE) for m in models], schema_generator=_Plain)
    parts = whole["$defs"]
    for part in parts.values():
        # Later releases may add keys, and the docstrings speak of Python.
        for key in ("description", "title", "additionalProperties"):
            part.pop(key, None)
    manifest = parts.pop(Manifest.__name__)
    manifest["properties"] |= {
        "format_version": {"const": FORMAT_VERSION},
        SEAL: {"type": "string"},
    }
    manifest["required"].append(SEAL)
    by_task = [
        {
            "if": {"properties": {"task": {"const": name}}},
            "then": {
                "properties": {"description": {"anyOf": [references[m, _MODE] for m in group]}}
            },
        }
        for name, group in described.items()
        if group
    ]
    return {
        "$schema": _Plain.schema_dialect,
        "title": f"graphport's manifest.json, format {FORMAT_VERSION}",
        **manifest,
        **({"allOf": by_task} if by_task else {}),
        "$defs": parts,
    }


def _model(target: str) -> Any:
    module, _, name = target.partition(":")
    return getattr(import_module(module), name)
