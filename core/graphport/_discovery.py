"""Finding the installed plugins through their entry points. The only caller of pluggy."""

import json
import os
from collections.abc import Iterator
from difflib import get_close_matches
from importlib import metadata
from pathlib import Path
from typing import get_args

import pluggy

from graphport._api import hookspecs
from graphport._api.backends import Artifact, Runner
from graphport._api.hookspecs import API_VERSION
from graphport._api.records import Record
from graphport._api.registry import SWITCH, Plugin, R, Registry
from graphport._options import Options, Request
from graphport._support import lazy_imports
from graphport._support.messages import brief, observer
from graphport._support.process import CRASHED_PLUGINS

#: The kind of record that each hook yields.
_KINDS: dict[str, type[Record]] = {
    name: get_args(hook.__annotations__["return"])[0]
    for name, hook in vars(hookspecs).items()
    if name.startswith("graphport_")
}
# Arguments of the commands and functions themselves, which no option may be named after.
_RESERVED = {"source", "output", "contract", "bundle", "inputs", "json", "debug", "help"}


def load_plugins() -> Registry:
    """The records of the plugins that are installed now. A broken plugin is left out."""
    points = sorted(metadata.entry_points(group="graphport"), key=lambda p: (p.name, p.value))
    return Registry(tuple(map(_load, points)))


def find_record(kind: type[R], name: str) -> R:
    """The installed record of that ``kind`` and ``name``."""
    return load_plugins().get(kind, name)


def open_graph(path: Path, threads: int | None = None) -> Runner:
    """Open the ONNX file at ``path`` on the default backend, with so many CPU ``threads``."""
    request = Request({"threads": threads} if threads else {})
    return load_plugins().fallback_backend().open(Artifact(path, path.parent), request)


def _load(point: metadata.EntryPoint) -> Plugin:
    distribution, version = (point.dist.name, point.dist.version) if point.dist else ("?", "?")
    off = os.environ.get(SWITCH, "").lower().replace("_", "-").replace(",", " ").split()
    if any(name.lower().replace("_", "-") in off for name in (point.name, distribution)):
        return Plugin(point.name, distribution, version, off=True)
    if how := json.loads(os.environ.get(CRASHED_PLUGINS, "{}")).get(point.name):
        return Plugin(point.name, distribution, version, problem=f"It ends the process ({how}).")
    observer.get().record("plugin", point.name)
    try:
        return Plugin(point.name, distribution, version, tuple(_records_of(point)))
    except (Exception, SystemExit) as error:  # one plugin's fault must not stop the others
        return Plugin(point.name, distribution, version, problem=brief(error))
    finally:
        observer.get().record("plugin", None)


def _records_of(point: metadata.EntryPoint) -> Iterator[Record]:
    module = point.load()
    wanted = getattr(module, "GRAPHPORT_API", None)
    if wanted != API_VERSION:
        raise ValueError(f"its GRAPHPORT_API is {wanted}, and this graphport offers {API_VERSION}")
    lazy_imports.declare(getattr(module, "GRAPHPORT_LAZY_IMPORTS", {}))
    # A manager for each plugin, so that records and faults can be traced to their owner.
    manager = pluggy.PluginManager("graphport")
    manager.add_hookspecs(hookspecs)
    manager.register(module, point.name)
    _check_hooks(manager, module)
    for hook, kind in _KINDS.items():
        for records in getattr(manager.hook, hook)():
            for record in records:
                if not isinstance(record, kind):
                    raise TypeError(f"{hook} gave a {type(record).__name__}, not a {kind.__name__}")
                for options in record.options:
                    _check_options(options)
                yield record


def _check_hooks(manager: pluggy.PluginManager, module: object) -> None:
    marked = {caller.name for caller in manager.get_hookcallers(module) or ()}
    named = {n for n in dir(module) if n.startswith("graphport_") and callable(getattr(module, n))}
    for name in sorted(marked | named):
        if name not in _KINDS:
            near = get_close_matches(name, _KINDS, n=1, cutoff=0)
            raise ValueError(f"there is no hook {name}; the nearest is {near[0]}")
        if name not in marked:
            raise ValueError(f"{name} lacks the decorator @hookimpl")


def _check_options(options: type[Options]) -> None:
    """Every class is read for every command, so a fault in one would stop them all."""
    for name, field in options.model_fields.items():
        if name in _RESERVED:
            raise ValueError(f"the option name {name!r} is reserved")
        if field.is_required():
            raise ValueError(f"the option {name!r} has no default")
