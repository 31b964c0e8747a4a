"""The installed records, and the options that they read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, TypeVar

from graphport._api.backends import Backend
from graphport._api.commands import Command
from graphport._api.records import Library, Loader, Record
from graphport._bundle.manifest import HIDDEN, BackendInfo
from graphport._options import ConvertOptions, Options, Request, RuntimeOptions, SourceOptions, flag
from graphport._support.install import extras, install_line
from graphport._support.messages import RequestError, UnavailableError, note

R = TypeVar("R", bound=Record)
SWITCH = "GRAPHPORT_DISABLE_PLUGINS"
_CORE_OPTIONS: tuple[type[Options], ...] = (ConvertOptions, SourceOptions, RuntimeOptions)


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


@dataclass(frozen=True)
class Registry:
    """The records of every plugin that loaded. Names decide, never the order of installation."""

    plugins: Sequence[Plugin]

    def all(self, kind: type[R]) -> list[R]:
        """Every record of a ``kind``, by name."""
        found = [r for plugin in self.plugins for r in plugin.records if isinstance(r, kind)]
        return sorted(found, key=lambda record: record.name)

    def get(self, kind: type[R], name: str) -> R:
        """The one record of that ``kind`` and ``name``."""
        found = [record for record in self.all(kind) if record.name == name]
        if len(found) > 1:
            owners = " and ".join(self.owner(record).distribution for record in found)
            cause = f"The {kind.__name__.lower()} {name!r} is provided by {owners}."
            raise RequestError(cause, "Uninstall all but one of them.")
        if found:
            return found[0]
        names = [record.name for record in self.all(kind)]
        what = f"No {kind.__name__.lower()} named {name!r} is installed"
        known = f"{what}; there is: {', '.join(names)}." if names else f"{what}."
        if near := get_close_matches(name.lower(), names, n=1, cutoff=0.8):
            raise RequestError(known, f"Did you mean {near[0]}?")
        if name in self.missing_extras():
            raise UnavailableError(known, f"Install it: {install_line(name)}")
        raise UnavailableError(known, f"Install the plugin that provides it.{self.broken_hint()}")

    def sole(self, kind: type[R]) -> R | None:
        """The record of a ``kind`` of which there may be only one, if it is installed."""
        found = self.all(kind)
        if len(found) > 1:
            owners = " and ".join(self.owner(record).distribution for record in found)
            raise RequestError(f"{owners} each have a {kind.__name__}.", f"Name one in {SWITCH}.")
        return next(iter(found), None)

    def fallback_backend(self) -> Backend:
        """The backend that runs a graph where the chosen ones cannot."""
        for backend in self.all(Backend):
            if backend.default and not backend.compile:
                if (availability := backend.availability(Request())).can_run:
                    return backend
                raise UnavailableError(availability.detail, availability.fix)
        raise self.lacks("backend that runs ONNX files as they are")

    def owner(self, record: Record) -> Plugin:
        return next(p for p in self.plugins if any(r is record for r in p.records))

    def missing_extras(self) -> list[str]:
        """The extras whose plugin is not installed."""
        installed = {plugin.name for plugin in self.plugins}
        known = installed | {library.extra for library in self.all(Library)}
        variants = tuple(f"{name}-" for name in installed)  # such as one for each CUDA
        return [extra for extra in extras() if not (extra in known or extra.startswith(variants))]

    def broken_hint(self) -> str:
        """Further lines for an error that a broken plugin may be behind."""
        lines = [f"{p.name} is broken: {p.problem}" for p in self.plugins if p.problem]
        lines += [f"{p.name} is switched off by {SWITCH}." for p in self.plugins if p.off]
        return "".join(f"\nThe plugin {line}" for line in lines)

    def lacks(self, what: str) -> UnavailableError:
        fix = f"The `doctor` command shows what can be added.{self.broken_hint()}"
        return UnavailableError(f"No {what} is installed.", fix)

    def options(self, command: str, records: Iterable[Record] | None = None) -> list[type[Options]]:
        """The option classes of ``command``: all, or those that it reads with these ``records``."""
        own = [each for each in self.all(Command) if each.name == command]
        scopes = {command, *(each.inherits for each in own)}
        if records is None:
            records = (record for plugin in self.plugins for record in plugin.records)
        found = [options for options in _CORE_OPTIONS if scopes & {*options.commands}]
        for record in (*own, *records):
            # What shapes a loaded model holds wherever a source is loaded.
            loading = {"convert"} if "source" in scopes and isinstance(record, Loader) else set()
            found += [each for each in record.options if (scopes | loading) & {*each.commands}]
        return list(dict.fromkeys(found))

    def reader(self, options: type[Options]) -> str:
        """The first distribution with a record that reads ``options``."""
        readers = (p for p in self.plugins if any(options in r.options for r in p.records))
        return "graphport" if options in _CORE_OPTIONS else next(readers).distribution

    def flag_clash(self, command: str, name: str) -> str | None:
        owners = [self.reader(each) for each in self.options(command) if name in each.model_fields]
        return f"{flag(name)} is declared by {' and '.join(owners)}." if len(owners) > 1 else None

    def request(self, command: str, keywords: Mapping[str, Any]) -> Request:
        """Check the names and values of a ``command``'s ``keywords``. None means "not given"."""
        classes = self.options(command)
        known = sorted({name for options in classes for name in options.model_fields})
        given: dict[str, Any] = {}
        for name, value in keywords.items():
            if value is None:
                continue
            if name not in known and name.removeprefix("no_") in known and isinstance(value, bool):
                name, value = name.removeprefix("no_"), not value
            if name not in known:
                near = get_close_matches(name, known, n=1)
                raise RequestError(
                    f"No installed plugin has the option {name!r} for `{command}`.",
                    f"Did you mean {near[0]!r}?" if near else f"There is: {', '.join(known)}.",
                )
            if clash := self.flag_clash(command, name):
                raise RequestError(clash, "Uninstall one of those plugins.")
            given[name] = value
        request = Request(given)
        for options in classes:
            request.read(options)
        return request

    def refuse_unread(
        self, request: Request, command: str, records: Iterable[Record], subject: str
    ) -> None:
        """Raise for what ``request`` gives and ``records`` ignore. ``subject`` names those."""
        read = {name for options in self.options(command, records) for name in options.model_fields}
        if unread := [flag(name, v) for name, v in request.given.items() if name not in read]:
            verb, them = ("does", "it") if len(unread) == 1 else ("do", "them")
            cause = f"{', '.join(unread)} {verb} not apply to {subject}."
            raise RequestError(cause, f"Leave {them} out.")


def stored_options(registry: Registry, info: BackendInfo, request: Request) -> dict[str, Any]:
    """What a bundle may set of a backend's options. Anybody can have written its manifest."""
    backends = (backend for backend in registry.all(Backend) if backend.name == info.name)
    taken = {}
    for options in (each for backend in backends for each in backend.options):
        for name in options.model_fields.keys() & info.options.keys():
            value = info.options[name]
            if name in options.run_code:
                if value and name not in request.given:
                    note(
                        f"The bundle was made with {flag(name)} {value}, which can run code and "
                        "is never taken from a bundle. Give it again if it is needed."
                    )
            elif isinstance(value, list):
                taken[name] = [each for each in value if HIDDEN not in str(each)]
            elif HIDDEN not in str(value):
                taken[name] = value
    return taken
