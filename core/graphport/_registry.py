"""Finding the installed plugins and their records. The only caller of pluggy."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from importlib import metadata
from typing import TypeVar

import pluggy

from graphport._errors import RequestError, UnavailableError, brief
from graphport._install import extras, install_line
from graphport._lifeline import CRASHED_PLUGINS
from graphport._progress import observer
from graphport._speed.options import BenchOptions, TuneOptions
from graphport.plugin import _hookspecs, _records
from graphport.plugin._calibration import CalibrationFormat, DatasetOptions, SampleOptions
from graphport.plugin._executors import BatchOptions, Executor
from graphport.plugin._options import ConvertOptions, Options, RuntimeOptions, SourceOptions, flag
from graphport.plugin._precision import BudgetOptions, Reducer
from graphport.plugin._records import Record

R = TypeVar("R", bound=Record)

CORE_OPTIONS: tuple[type[Options], ...] = (
    ConvertOptions,
    SourceOptions,
    BudgetOptions,
    SampleOptions,
    DatasetOptions,
    RuntimeOptions,
    BenchOptions,
    TuneOptions,
    BatchOptions,
)
_HOOKS: dict[type[Record], str] = {
    _records.Loader: "graphport_loaders",
    _records.Exporter: "graphport_exporters",
    _records.Postprocessor: "graphport_postprocessors",
    _records.Pass: "graphport_passes",
    Reducer: "graphport_reducers",
    CalibrationFormat: "graphport_calibration_formats",
    _records.Backend: "graphport_backends",
    _records.Task: "graphport_tasks",
    _records.Contract: "graphport_contracts",
    _records.Command: "graphport_commands",
    _records.Library: "graphport_libraries",
    Executor: "graphport_executors",
}
SWITCH = "GRAPHPORT_DISABLE_PLUGINS"
# Arguments of the commands and functions themselves, which no option may be named after.
_RESERVED = frozenset(
    {"source", "output", "contract", "bundle", "inputs", "json", "debug", "help"}
    | {"recipe", "matrix", "jobs", "gpu", "format_version"}
)


@dataclass(frozen=True)
class Plugin:
    name: str
    distribution: str
    version: str
    records: tuple[Record, ...] = ()
    #: Why it could not be loaded.
    problem: str | None = None
    #: The user has switched it off, and it was not imported.
    off: bool = False


def kind_name(kind: type[Record]) -> str:
    return kind.__name__.lower()


class Registry:
    """The records of every plugin that loaded. Made anew for each run."""

    def __init__(self) -> None:
        points = sorted(metadata.entry_points(group="graphport"), key=lambda p: (p.name, p.value))
        self.plugins = tuple(_load(point) for point in points)

    def all(self, kind: type[R]) -> list[R]:
        """Every record of a kind, by name."""
        found = [r for plugin in self.plugins for r in plugin.records if isinstance(r, kind)]
        return sorted(found, key=lambda record: record.name)

    def get(self, kind: type[R], name: str) -> R:
        """The one record of that name."""
        found = [record for record in self.all(kind) if record.name == name]
        if len(found) > 1:
            raise RequestError(self._clash(found), "Uninstall all but one of them.")
        if found:
            return found[0]
        names = [record.name for record in self.all(kind)]
        what = f"No {kind_name(kind)} named {name!r} is installed"
        known = f"{what}; there is: {', '.join(names)}." if names else f"{what}."
        if near := get_close_matches(name.lower(), names, n=1, cutoff=0.8):
            raise RequestError(known, f"Did you mean {near[0]}?")
        if name in self.missing_extras():
            raise UnavailableError(known, f"Install it: {install_line(name)}")
        raise UnavailableError(known, f"Install the plugin that provides it.{self.broken_hint()}")

    def owner(self, record: Record) -> Plugin:
        return next(p for p in self.plugins if any(r is record for r in p.records))

    def missing_extras(self) -> list[str]:
        """The extras whose plugin is not installed."""
        installed = {plugin.name for plugin in self.plugins}
        flavours = {library.extra for library in self.all(_records.Library)}
        variants = tuple(f"{name}-" for name in installed)  # such as one for each CUDA
        known = installed | flavours
        return [extra for extra in extras() if not (extra in known or extra.startswith(variants))]

    def broken_hint(self) -> str:
        """Further lines for an error that a broken plugin may be behind."""
        broken = (plugin for plugin in self.plugins if plugin.problem)
        lines = [f"The plugin {p.name} is broken: {p.problem}" for p in broken]
        lines += [
            f"The plugin {p.name} is switched off by {SWITCH}." for p in self.plugins if p.off
        ]
        return "".join(f"\n{line}" for line in lines)

    def options(self, command: str) -> dict[type[Options], str]:
        """The option classes of a command, each with the name of a plugin that reads it."""
        found: dict[type[Options], str] = dict.fromkeys(CORE_OPTIONS, "graphport")
        for plugin in self.plugins:
            for record in plugin.records:
                for options in record.options:
                    found.setdefault(options, plugin.distribution)
        # What shapes a loaded model also shapes its samples.
        loading = {o for loader in self.all(_records.Loader) for o in loader.options}
        return {
            options: owner
            for options, owner in found.items()
            if options.offered_for(
                "convert" if command == "dataset" and options in loading else command
            )
        }

    def conflicts(self, plugin: Plugin) -> Iterator[str]:
        """The plugin's records and flags whose names something else has taken too."""
        for record in plugin.records:
            twins = [other for other in self.all(type(record)) if other.name == record.name]
            if len(twins) > 1:
                yield self._clash(twins)
        for options in dict.fromkeys(o for record in plugin.records for o in record.options):
            for name in options.model_fields:
                clashes = (self.flag_clash(command, name) for command in options.commands)
                if clash := next(filter(None, clashes), None):
                    yield clash

    def flag_clash(self, command: str, name: str) -> str | None:
        owners = [owner for o, owner in self.options(command).items() if name in o.model_fields]
        return f"{flag(name)} is declared by {' and '.join(owners)}." if len(owners) > 1 else None

    def _clash(self, twins: Sequence[Record]) -> str:
        owners = " and ".join(self.owner(record).distribution for record in twins)
        return f"The {kind_name(type(twins[0]))} {twins[0].name!r} is provided by {owners}."


def switched_off() -> set[str]:
    """The names of plugins, or of their distributions."""
    return set(map(_plain, os.environ.get(SWITCH, "").replace(",", " ").split()))


def _plain(name: str) -> str:
    return name.lower().replace("_", "-")


def _load(point: metadata.EntryPoint) -> Plugin:
    distribution, version = (point.dist.name, point.dist.version) if point.dist else ("?", "?")
    if switched_off() & {_plain(point.name), _plain(distribution)}:
        return Plugin(point.name, distribution, version, off=True)
    if how := json.loads(os.environ.get(CRASHED_PLUGINS, "{}")).get(point.name):
        return Plugin(point.name, distribution, version, problem=f"It ends the process ({how}).")
    observer.get().loading_plugin(point.name)
    try:
        return Plugin(point.name, distribution, version, tuple(_records_of(point)))
    except (Exception, SystemExit) as error:  # one plugin's fault must not stop the others
        return Plugin(point.name, distribution, version, problem=brief(error))
    finally:
        observer.get().loading_plugin(None)


def _records_of(point: metadata.EntryPoint) -> Iterator[Record]:
    module = point.load()
    wanted = getattr(module, "GRAPHPORT_API", None)
    if wanted != _hookspecs.API_VERSION:
        raise ValueError(
            f"its GRAPHPORT_API is {wanted}, and this graphport offers {_hookspecs.API_VERSION}"
        )
    # A manager for each plugin, so that records and faults can be traced to their owner.
    manager = pluggy.PluginManager("graphport")
    manager.add_hookspecs(_hookspecs)
    manager.register(module, point.name)
    _check_hooks(manager, module)
    for kind, hook in _HOOKS.items():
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
        if name not in _HOOKS.values():
            near = get_close_matches(name, _HOOKS.values(), n=1, cutoff=0)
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
