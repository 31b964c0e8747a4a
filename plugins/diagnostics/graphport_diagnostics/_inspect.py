"""The ``inspect`` command."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from graphport import Bundle
from graphport.graphs import all_nodes, input_specs, opset_of, output_specs
from graphport.pipeline import choose_loader
from graphport.plugin import Registry, Request, Shell, Source, Verdict, stage
from graphport_diagnostics._summary import bundle_rows, tensor_rows

Row = Sequence[str]
_LABELS_SHOWN = 8


def inspect(shell: Shell, registry: Registry, /, source: str) -> None:
    path = Source(source).path
    if path and Bundle.is_at(path):
        _inspect_bundle(shell, path)
    else:
        _inspect_source(shell, registry, Source(source))


def _inspect_bundle(shell: Shell, path: Path) -> None:
    with stage("open"):
        bundle = Bundle(path)
        files = bundle.check_files()
    manifest = bundle.manifest
    if shell.as_json:
        intact = files.status == "passed"
        shell.json(bundle.to_json() | {"intact": intact, "verified": bundle.verified and intact})
        return
    shell.table(str(path), [*bundle_rows(bundle), *_label_rows(manifest.labels)])
    shell.table("Description", _flatten(manifest.description))
    options = [
        (name, each.origin, json.dumps(each.value)) for name, each in manifest.options.items()
    ]
    shell.table("Options", options)
    shell.table("Tools", manifest.tools.items())
    if manifest.notes:
        shell.table("Notes", [(text,) for text in manifest.notes])
    verdict = Verdict([*manifest.checks, files], manifest.assumptions)
    shell.table(str(verdict), verdict.rows())


def _inspect_source(shell: Shell, registry: Registry, source: Source) -> None:
    with stage("load"):
        loader = choose_loader(registry, source, None)
    with stage("load", loader.name, slow=True), loader.context():
        model = loader.load(source, Request())
    facts: dict[str, Any] = {
        "source": source.text,
        "loader": loader.name,
        "task": model.task,
        "labels": model.labels,
        "description": model.description,
        "assumptions": [each.model_dump() for each in model.assumptions],
    }
    rows: list[Row] = [("loader", loader.name), ("task", model.task), *_label_rows(model.labels)]
    rows += [("assumed", str(each)) for each in model.assumptions]
    if isinstance(graph := model.network, onnx.ModelProto):
        inputs, outputs = input_specs(graph), output_specs(graph)
        operators = Counter(node.op_type for node in all_nodes(graph)).most_common()
        facts |= {
            "opset": opset_of(graph),
            "inputs": [spec.model_dump() for spec in inputs],
            "outputs": [spec.model_dump() for spec in outputs],
            "operators": dict(operators),
        }
        rows += [("opset", str(facts["opset"])), *tensor_rows(inputs, outputs)]
        rows.append(("operators", ", ".join(f"{name} {count}" for name, count in operators)))
    else:
        rows += _flatten(model.description)
    if shell.as_json:
        shell.json(facts)
    else:
        shell.table(source.text, rows)


def _label_rows(labels: Sequence[str]) -> list[Row]:
    more = f", ... ({len(labels)} in all)" if len(labels) > _LABELS_SHOWN else ""
    return [("labels", ", ".join(labels[:_LABELS_SHOWN]) + more)] if labels else []


def _flatten(data: Mapping[str, Any], prefix: str = "") -> Iterator[Row]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)
