"""A program that runs a bundle with the bare runtime."""

from __future__ import annotations

from graphport._bundle.manifest import Manifest
from graphport._registry import Registry
from graphport.plugin._adapter import Adapter
from graphport.plugin._records import Backend

_END = """\
for name, array in outputs.items():
    print(name, array.dtype, array.shape)
"""


def snippet_for(manifest: Manifest, registry: Registry, adapter: Adapter) -> tuple[str, str] | None:
    """A backend's name and the program. Names enter it only as literals."""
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
