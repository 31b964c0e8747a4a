"""The ``plugins`` and ``doctor`` commands."""

from __future__ import annotations

import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import graphport
from graphport.plugin import (
    Backend,
    GraphportError,
    Library,
    Plugin,
    Registry,
    Request,
    RequestError,
    Shell,
    install_line,
    pip_line,
    stage,
)

_SWITCH = "GRAPHPORT_DISABLE_PLUGINS"
_STYLES = {
    "ok": "green",
    "broken": "bold red",
    **dict.fromkeys(("off", "absent", "limited"), "yellow"),
}
_SWITCHED_OFF = f"switched off by {_SWITCH}"


@dataclass(frozen=True)
class _Finding:
    name: str
    #: "broken" makes ``doctor`` fail. What is merely absent or limited does not.
    status: str
    detail: str
    fix: str = ""


def _describe(registry: Registry, plugin: Plugin) -> dict[str, Any]:
    problem = plugin.problem or " ".join(dict.fromkeys(_conflicts(registry, plugin))) or None
    records = [record for record in plugin.records if not isinstance(record, Library)]
    return {
        "name": plugin.name,
        "distribution": plugin.distribution,
        "version": plugin.version,
        "status": "off" if plugin.off else "broken" if problem else "ok",
        "problem": problem,
        "provides": [f"{type(record).__name__.lower()}:{record.name}" for record in records],
    }


def plugins(shell: Shell, registry: Registry, /) -> None:
    listing = [_describe(registry, plugin) for plugin in registry.plugins]
    if shell.as_json:
        shell.json(listing)
        return
    rows: list[Sequence[str]] = [
        (
            p["status"],
            p["name"],
            p["version"],
            _SWITCHED_OFF
            if p["status"] == "off"
            else p["problem"] or ", ".join(p["provides"]) or "options for other plugins",
        )
        for p in listing
    ]
    shell.table("Plugins", rows or [("none",)], **_STYLES)


def doctor(shell: Shell, registry: Registry, /) -> int:
    sections = {
        "plugins": list(_plugin_findings(registry)),
        "libraries": [_library_finding(registry, library) for library in registry.all(Library)],
        "backends": [_backend_finding(backend) for backend in registry.all(Backend)],
    }
    findings = [finding for section in sections.values() for finding in section]
    system = {
        "graphport": graphport.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "environment": sys.prefix,
    }
    if shell.as_json:
        shell.json(system | {title: list(map(asdict, found)) for title, found in sections.items()})
    else:
        shell.table("System", system.items())
        for title, found in sections.items():
            rows: list[Sequence[str]] = [(f.status, f.name, f.detail) for f in found]
            shell.table(title.capitalize(), rows or [("none",)], **_STYLES)
        for finding in findings:
            if finding.fix:
                shell.print(f"For {finding.name}: {finding.fix}")
    return int(any(finding.status == "broken" for finding in findings))


def _plugin_findings(registry: Registry) -> Iterator[_Finding]:
    for plugin in registry.plugins:
        if problem := _describe(registry, plugin)["problem"]:
            removal = pip_line("uninstall", plugin.distribution)
            fix = f"update it, set {_SWITCH}={plugin.name}, or {removal}"
            yield _Finding(plugin.name, "broken", problem, fix)
        elif plugin.off:
            yield _Finding(plugin.name, "off", _SWITCHED_OFF)
        else:
            yield _Finding(plugin.name, "ok", f"{plugin.distribution} {plugin.version}")
    for extra in registry.missing_extras():
        yield _Finding(extra, "absent", "not installed", install_line(extra))


def _library_finding(registry: Registry, library: Library) -> _Finding:
    builds = {}
    for name in library.distributions:
        with suppress(metadata.PackageNotFoundError):
            builds[name] = metadata.version(name)
    detail = " and ".join(f"{name} {version}" for name, version in builds.items())
    if len(builds) > 1:
        fix = f"{pip_line('uninstall', *builds)}, then install just one of them"
        return _Finding(library.name, "broken", f"{detail} overwrite each other's files", fix)
    if not builds and find_spec(library.name) is None:
        if library.extra:
            detail = f"not installed; {library.summary}"
            line = library.install() if library.install else install_line(library.extra)
            return _Finding(library.name, "absent", detail, line)
        fix = pip_line("install", library.distributions[0])
        return _Finding(library.name, "broken", f"not installed; {library.summary}", fix)
    try:
        with stage("import", library.name, slow=True):
            module = library.load() if library.load else import_module(library.name)
    except GraphportError as error:
        fix = pip_line("install", "--force-reinstall", *(builds or library.distributions[:1]))
        return _Finding(library.name, "broken", error.cause, error.fix if library.extra else fix)
    return _Finding(library.name, "ok", detail or str(getattr(module, "__version__", "")))


def _backend_finding(backend: Backend) -> _Finding:
    try:
        with stage("import", backend.name, slow=True):
            state = backend.availability(Request())
    except GraphportError as error:
        return _Finding(backend.name, "broken", error.cause, error.fix)
    abilities = (("compile", state.can_compile), ("run", state.can_run))
    summary = ", ".join(f"can{'' if able else 'not'} {verb}" for verb, able in abilities)
    status = "ok" if state.can_compile and state.can_run else "limited"
    return _Finding(backend.name, status, f"{summary}. {state.detail}".strip(), state.fix)


def _conflicts(registry: Registry, plugin: Plugin) -> Iterator[str]:
    """The plugin's records and flags whose names something else has taken too."""
    for record in plugin.records:
        try:
            registry.get(type(record), record.name)
        except RequestError as clash:
            yield clash.cause
    for options in dict.fromkeys(each for record in plugin.records for each in record.options):
        for name in options.model_fields:
            yield from filter(None, (registry.flag_clash(each, name) for each in options.commands))
