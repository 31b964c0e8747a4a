"""When a kept result may be used.

Its key holds the request and the installation. What a stage reads is known only once it has run,
so the entry lists those files and the modules that were imported, and each must be unchanged.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from graphport import Bundle
from graphport.plugin import (
    Backend,
    CacheSession,
    ConversionJob,
    Graph,
    Options,
    Registry,
    Request,
    Source,
    brief,
    depends_on,
    note,
    stage,
    watch_inputs,
)
from graphport_cache._plugin import CacheOptions
from graphport_cache._store import Store
from graphport_cache.snapshot import (
    Snapshot,
    changed_meanwhile,
    cpu_features,
    cpu_name,
    installation,
)

T = TypeVar("T")
_INDEX, _BUNDLE, _NETWORK = "entry.json", "bundle", "network.onnx"


@contextmanager
def open_session(
    registry: Registry, source: Source, request: Request, workspace: Path
) -> Iterator[CacheSession | None]:
    wanted = request.read(CacheOptions).cache and source.value is None
    with stage("request"):
        store = Store.from_environment() if wanted else None
    session = (
        _Session(store, registry, source, request, workspace) if store and store.limit else None
    )
    with watch_inputs(session.snapshot.add) if session else nullcontext():
        # Also without a cache, since a batch watches them too.
        depends_on(Path(source.text))
        for options in map(request.read, registry.options("convert")):
            for value in (getattr(options, name) for name in options.model_fields_set):
                for each in value if isinstance(value, tuple) else [value]:
                    # A text may be the name of a file, now or later.
                    is_name = isinstance(each, str) and not os.path.isdir(each)  # noqa: PTH112
                    if is_name or isinstance(each, Path):
                        depends_on(Path(each))
        yield session


@dataclass(frozen=True)
class _Session:
    store: Store
    registry: Registry
    source: Source
    request: Request
    workspace: Path
    snapshot: Snapshot = field(default_factory=Snapshot)

    def restore_bundle(self) -> tuple[Path, Sequence[Path]] | None:
        def unpack(data: Any, archive: zipfile.ZipFile) -> tuple[Bundle, list[Path]] | None:
            archive.extractall(self.workspace, [n for n in archive.namelist() if n != _INDEX])
            (bundle := Bundle(self.workspace / _BUNDLE)).require_whole()
            same = self._backend_states(bundle) == data["backends"]
            return (bundle, list(map(Path, data["sources"]))) if same else None

        # A name may stand for other weights tomorrow.
        if not (self.source.path and (found := self._fetch(self._bundle_key(), unpack))):
            return None
        bundle, sources = found
        reused = (
            "Nothing has changed, so the bundle and its checks come from the cache. "
            "Add --no-cache to convert again."
        )
        for text in (*bundle.manifest.notes, reused):
            note(text, keep=False)
        return bundle.path, sources

    def keep_bundle(self, job: ConversionJob, folder: Path) -> None:
        if self.source.path and (bundle := Bundle(folder)).verified:
            sources = [str(path.absolute()) for path in job.conversion.model.files]
            names = (bundle.manifest_file.name, *bundle.manifest.files)
            data = {"sources": sources, "backends": self._backend_states(bundle)}
            self._keep(self._bundle_key(), data, {f"{_BUNDLE}/{n}": bundle.file(n) for n in names})

    def restore_network(self, job: ConversionJob) -> Graph | None:
        import onnx

        def unpack(data: Any, archive: zipfile.ZipFile) -> Graph:
            proto = onnx.load_from_string(archive.read(_NETWORK))
            conversion = replace(job.conversion, opset=data["opset"])
            for text in data["notes"]:
                note(text)
            return Graph(proto, conversion, conversion.plan.axes, tuple(data["steps"]))

        return self._fetch(self._network_key(job), unpack)

    def keep_network(self, job: ConversionJob, network: Graph, notes: Sequence[str]) -> None:
        from graphport.graphs import is_large, write_graph

        if not (network.added_domains or is_large(network.proto)):
            data = {"steps": network.steps, "notes": notes, "opset": network.conversion.opset}
            write_graph(network.proto, file := self.workspace / _NETWORK)
            self._keep(self._network_key(job), data, {_NETWORK: file})
            file.unlink()

    def restore(self, key: Sequence[object]) -> Any:
        return self._fetch(self._key(*key), lambda data, archive: data)

    def keep(self, key: Sequence[object], data: object) -> None:
        self._keep(self._key(*key), data, {})

    def _bundle_key(self) -> str:
        return self._key("bundle", _given(self.request, self.registry.options("convert")))

    def _network_key(self, job: ConversionJob) -> str:
        """The network outlasts a change of outputs, thresholds or precision."""
        conversion, plan = job.conversion, job.conversion.plan
        records = (job.loader, job.exporter, *job.network_steps)
        return self._key(
            "network",
            [(each.name, _given(conversion.request, each.options)) for each in records],
            [self.snapshot.fingerprints.get(str(p.absolute())) for p in conversion.model.files],
            [repr(plan.inputs), repr(plan.axes), vars(conversion.capabilities)],
            [conversion.opset, job.options.opset],
        )

    def _key(self, *parts: object) -> str:
        """The parts are JSON data, or have a stable text."""
        text = json.dumps([self.source.text, self._place, *parts], sort_keys=True, default=_plain)
        return hashlib.sha256(text.encode()).hexdigest()

    @cached_property
    def _place(self) -> object:
        """All that a request's meaning and its checks depend on, beside its files."""
        off = [plugin.name for plugin in self.registry.plugins if plugin.off]
        return [Path.cwd(), sys.executable, cpu_name(), cpu_features(), installation(), off]

    def _backend_states(self, bundle: Bundle) -> list[str]:
        """These name the devices, for one of which an engine was built and checked."""
        given, stored = self.request.given, bundle.manifest.backends
        backends = ((self.registry.get(Backend, info.name), info.options) for info in stored)
        return [str(each.availability(Request(given, options))) for each, options in backends]

    def _fetch(self, key: str, unpack: Callable[[Any, zipfile.ZipFile], T]) -> T | None:
        """What ``unpack`` makes of the entry's data and files, if it holds and is whole."""
        path = self.store.path(key)
        if not (self.snapshot.complete and os.access(path, os.F_OK)):
            return None
        try:
            with zipfile.ZipFile(path) as archive:
                index = json.loads(archive.read(_INDEX))
                found = unpack(index["data"], archive) if self.snapshot.holds(index) else None
        except FileNotFoundError:
            return None
        except Exception as error:  # the stage is run, and writes it anew
            note(f"An entry of the cache cannot be used. {brief(error)}", keep=False)
            return None
        with suppress(OSError):
            os.utime(path)
        for name, was in index["inputs"].items() if found is not None else ():
            self.snapshot.fingerprints.setdefault(name, was)
            depends_on(Path(name))  # what was not read this time still counts
        return found

    def _keep(self, key: str, data: object, files: Mapping[str, bytes | Path]) -> None:
        record = self.snapshot.record(lambda path: path.is_relative_to(self.workspace))
        if not self.snapshot.complete or changed_meanwhile(record):
            return
        try:
            self.store.write(key, {_INDEX: json.dumps({"data": data, **record}).encode(), **files})
        except OSError as error:
            cause = f"The cache in {self.store.folder} cannot be written ({error.strerror})."
            note(f"{cause} GRAPHPORT_CACHE names another folder.", keep=False)


def _given(request: Request, classes: Iterable[type[Options]]) -> dict[str, Any]:
    """The options of these classes that were set, as JSON data."""
    dumps = (request.read(each).model_dump(mode="json", exclude_unset=True) for each in classes)
    return {name: value for dump in dumps for name, value in dump.items()}


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, frozenset) else str(value)
