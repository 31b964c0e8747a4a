"""The exported network, which outlasts a change of outputs, thresholds or precision."""

from __future__ import annotations

import zipfile
from collections.abc import Callable
from typing import Any

import onnx

from graphport._cache.cache import Cache, given_values
from graphport._pipeline.graph import Network, NetworkSource
from graphport._pipeline.job import Job
from graphport._progress import collect_notes, note
from graphport.plugin._options import ConvertOptions

_FILE = "network.onnx"


def network_of(job: Job, cache: Cache) -> NetworkSource:
    conversion, recipe = job.conversion, job.recipe
    passes = [step for step in recipe.passes if step.scope == "network"]
    if cache.inputs is None or any(step.custom_domains for step in passes):
        return lambda make: make()
    records = (job.loader, recipe.exporter, *passes)
    key = cache.key(
        "network",
        [(each.name, given_values(conversion.request, each.options)) for each in records],
        [cache.inputs.fingerprints.get(str(path.absolute())) for path in conversion.model.files],
        [repr(conversion.plan.inputs), repr(conversion.plan.axes), vars(conversion.capabilities)],
        [conversion.opset, conversion.request.read(ConvertOptions).opset],
    )

    def unpack(data: Any, archive: zipfile.ZipFile) -> tuple[Network, list[str]]:
        return Network(onnx.load_from_string(archive.read(_FILE)), data["steps"]), data["notes"]

    def obtain(make: Callable[[], Network]) -> Network:
        if found := cache.fetch(key, unpack):
            network, notes = found
            for text in notes:
                note(text)
            return network
        with collect_notes() as notes:
            network = make()
        if network.graph.ByteSize() < onnx.checker.MAXIMUM_PROTOBUF:
            data = {"steps": network.steps, "notes": notes}
            cache.keep(key, data, {_FILE: network.graph.SerializeToString()})
        return network

    return obtain
