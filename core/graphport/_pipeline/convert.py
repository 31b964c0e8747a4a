"""The way in: from a call to a request, and from the cache or the pipeline to a bundle."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from graphport._bundle.bundle import MANIFEST, Bundle, require_whole
from graphport._bundle.destination import Destination
from graphport._cache.cache import Cache, depend_on_options, given_values
from graphport._inputs import depends_on, recording
from graphport._progress import collect_notes, observer, stage
from graphport._registry import Registry
from graphport._requests import make_request
from graphport._scratch.workspace import workspace
from graphport.plugin._data import FileLayout, Source
from graphport.plugin._options import ConvertOptions, Request
from graphport.plugin._records import Backend, Contract

_INSIDE = "bundle"


def convert(
    source: str | os.PathLike[str] | object,
    output: str | os.PathLike[str] | FileLayout | None = None,
    *,
    contract: str | Contract | None = None,
    **options: Any,
) -> Bundle:
    """Convert a source into a verified bundle, or raise a ``GraphportError`` and write nothing.

    The source is a path, a name, or an object that a loader knows, such as a PyTorch module.

    The keywords are the command line's flags, with underscores: ``size="480x640"``,
    ``batch="1..8"``, ``embed_preprocess=True``. ``contract`` names a plugin's tensor contract, or
    is a copy of one that attaches the same tensors under other names.
    """
    with stage("request"):
        registry = Registry()
        request = make_request(registry, "convert", options)
        given = Source.of(source)
        destination = Destination(output, given, request.read(ConvertOptions).replace)
        destination.refuse_overwriting(filter(None, [given.path]))
        destination.refuse_foreign_files()
        if isinstance(contract, str):
            contract = registry.get(Contract, contract)
        cache = Cache(given, request)

    with collect_notes() as notes, recording(cache.inputs), ExitStack() as cleanup:
        classes = registry.options("convert")
        depend_on_options(request, classes)
        depends_on(Path(given.text))
        # A name may stand for other weights tomorrow, and a script's layout is code.
        whole = cache.inputs and given.path and not (contract or destination.loose)
        key = cache.key("bundle", given_values(request, classes))
        if whole and (bundle := _from_the_cache(cache, key, registry, request, destination)):
            return bundle

        from graphport._pipeline.make import make  # which imports much that a hit does not need

        def keep(bundle: Bundle, sources: Sequence[Path]) -> None:
            if whole and bundle.verified:
                names = (MANIFEST, *bundle.manifest.files)
                data = {
                    "sources": [str(path.absolute()) for path in sources],
                    "backends": _backend_states(registry, request, bundle),
                }
                cache.keep(key, data, {f"{_INSIDE}/{name}": bundle.file(name) for name in names})

        return make(registry, given, request, contract, destination, cache, notes, keep, cleanup)


def _from_the_cache(
    cache: Cache, key: str, registry: Registry, request: Request, destination: Destination
) -> Bundle | None:
    def unpack(scratch: Path, data: Any, archive: zipfile.ZipFile) -> list[Path] | None:
        archive.extractall(scratch)
        bundle = Bundle(scratch / _INSIDE)
        require_whole(bundle)
        same = _backend_states(registry, request, bundle) == data["backends"]
        return list(map(Path, data["sources"])) if same else None

    with stage("write"), workspace(destination.resolved) as scratch:
        sources = cache.fetch(key, partial(unpack, scratch))
        if sources is None:
            return None
        destination.refuse_overwriting(sources)
        bundle = destination.publish(scratch / _INSIDE)
    reused = "Nothing has changed, so the bundle and its checks are the cache's (--no-cache)."
    for text in (*bundle.manifest.notes, reused):
        observer.get().noted(text)
    return bundle


def _backend_states(registry: Registry, request: Request, bundle: Bundle) -> list[str]:
    """These name the devices, for one of which an engine was built and checked."""
    return [
        str(registry.get(Backend, info.name).availability(Request(request.given, info.options)))
        for info in bundle.manifest.backends
    ]
