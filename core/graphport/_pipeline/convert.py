"""The way in: from a call to a request, and from the cache or the pipeline to a bundle."""

import os
from contextlib import nullcontext
from typing import Any

from graphport._api.data import FileLayout, Source
from graphport._api.records import Contract
from graphport._api.registry import Registry
from graphport._api.stages import Cache
from graphport._bundle.bundle import Bundle
from graphport._bundle.destination import Destination
from graphport._discovery import load_plugins
from graphport._options import ConvertOptions
from graphport._support.atomic import workspace
from graphport._support.messages import collect_notes, stage


def convert(
    source: str | os.PathLike[str] | object,
    output: str | os.PathLike[str] | FileLayout | None = None,
    *,
    contract: str | Contract | None = None,
    **options: Any,
) -> Bundle:
    """Convert a source into a verified bundle, or raise a ``GraphportError`` and write nothing.

    Args:
        source: A path, a name, or an object that a loader knows, such as a PyTorch module.
        output: The bundle's folder. The default is the source's name with "-bundle".
        contract: The name of a plugin's tensor contract, or a copy of one with other names.
        options: The command line's flags, with underscores: ``size="480x640"``, ``batch="1..8"``.
    """
    with stage("request"):
        registry = load_plugins()
    return convert_with(registry, source, output, contract=contract, **options)


def convert_with(
    registry: Registry,
    /,
    source: object,
    output: str | os.PathLike[str] | FileLayout | None = None,
    *,
    contract: str | Contract | None = None,
    **options: Any,
) -> Bundle:
    """``convert``, with plugins that are loaded already."""
    with stage("request"):
        given = Source.of(source)
        request = registry.request("convert", options)
        layout, place = (output, output.model) if isinstance(output, FileLayout) else (None, output)
        replaces = request.read(ConvertOptions).replace
        destination = Destination(place, given.text, replaces, single_file=bool(layout))
        contract = registry.get(Contract, contract) if isinstance(contract, str) else contract
        cache = registry.sole(Cache)

    with (
        stage("write"),
        collect_notes() as notes,
        workspace(destination.resolved) as folder,
        cache.open(registry, given, request, folder) if cache else nullcontext() as session,
    ):
        if session and not (contract or layout) and (found := session.restore_bundle()):
            finished, sources = found
            destination.refuse_overwriting(sources)
            return destination.publish(finished)

        # These import numpy and onnx, which take longer than a hit in the cache.
        from graphport._pipeline.resolve import resolve
        from graphport._pipeline.run import run

        with resolve(registry, given, request, folder, contract, layout, session) as job:
            return run(job, destination, notes)
