"""``report.html``: what was checked, on one page. All text goes through the template's escaping."""

from __future__ import annotations

import json
from base64 import b64encode
from functools import cache
from pathlib import Path

import jinja2

from graphport.plugin import Adapter, Backend, Manifest, Registry, Verdict, Verification

_REPORT = "report.html"
_END = """\
for name, array in outputs.items():
    print(name, array.dtype, array.shape)
"""


def write_report(
    registry: Registry, folder: Path, manifest: Manifest, adapter: Adapter, found: Verification
) -> list[str]:
    backend, examples = next(iter(found.examples.items()), (None, ()))
    pictures = [
        (title, *(b64encode(jpeg).decode() for jpeg in sides))
        for title, *sides in (adapter.pictures(examples) if examples else ())
    ]
    page = _template().render(
        m=manifest,
        verdict=Verdict(manifest.checks, manifest.assumptions),
        pictures=pictures,
        drawn_by=backend,
        snippet=_snippet(manifest, registry, adapter),
    )
    (folder / _REPORT).write_text(page, encoding="utf-8", errors="replace", newline="\n")
    return [_REPORT]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["plain"] = _plain
    return environment.from_string(Path(__file__).with_name(_REPORT).read_text(encoding="utf-8"))


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _snippet(manifest: Manifest, registry: Registry, adapter: Adapter) -> tuple[str, str] | None:
    """A backend's name, and a program for its bare runtime. Names enter it only as literals."""
    own = [info.name for info in manifest.backends if not info.prepared_only]
    backends = [registry.get(Backend, name) for name in own]
    backends += [each for each in registry.all(Backend) if each.default and not each.compile]
    backend = next((each for each in backends if each.snippet), None)
    if backend is None:
        return None
    lines = [(adapter.snippet() or _zeros(manifest)).rstrip(), ""]
    if manifest.batch and (count := manifest.batch.low) > 1:
        lines.append(f"inputs = [np.repeat(each, {count}, axis=0) for each in inputs]")
    lines.append(f"feeds = dict(zip({[spec.name for spec in manifest.inputs]!r}, inputs))")
    lines.append(f"names = {[spec.name for spec in manifest.outputs]!r}")
    return backend.name, "\n".join(["import numpy as np", *lines, "", backend.snippet or "", _END])


def _zeros(manifest: Manifest) -> str:
    lengths = {name: axis.traced for name, axis in manifest.axes.items()}
    shapes = [spec.shape_at(lengths) for spec in manifest.inputs]
    shapes = [(1, *shape[1:]) for shape in shapes] if manifest.batch else shapes
    arrays = zip(shapes, manifest.inputs, strict=True)
    rows = "".join(f"    np.zeros({shape}, {spec.dtype!r}),\n" for shape, spec in arrays)
    return f"\ninputs = [  # your own go here\n{rows}]"
