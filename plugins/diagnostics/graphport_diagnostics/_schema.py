"""The JSON Schema of ``manifest.json``, with the descriptions of the installed tasks."""

from __future__ import annotations

import pkgutil
from typing import Any, Literal

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from graphport.plugin import Manifest, Registry, Shell, Task, stage

_MODE: Literal["serialization"] = "serialization"


class _Plain(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def main(shell: Shell, registry: Registry, /) -> None:
    with stage("schema"):
        shell.json(_manifest_schema(registry))


def _manifest_schema(registry: Registry) -> dict[str, Any]:
    described = {
        task.name: list(map(pkgutil.resolve_name, task.described_by)) for task in registry.all(Task)
    }
    models = dict.fromkeys([Manifest, *(each for group in described.values() for each in group)])
    references, whole = models_json_schema([(m, _MODE) for m in models], schema_generator=_Plain)
    parts = whole["$defs"]
    for part in parts.values():
        # Later releases may add keys, and the docstrings speak of Python.
        for key in ("description", "title", "additionalProperties"):
            part.pop(key, None)
    manifest = parts.pop(Manifest.__name__)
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
        "title": "graphport's manifest.json",
        **manifest,
        **({"allOf": by_task} if by_task else {}),
        "$defs": parts,
    }
