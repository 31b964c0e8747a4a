"""The public names, arguments, hooks and flags. `nox -s docs` adds new ones to surface.txt.

It never takes one out: programs that were written against a release must keep working.
"""

import dataclasses
import enum
import inspect
import re
import sys
from importlib import import_module
from pathlib import Path

import pydantic

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from graphport._api import hookspecs
from graphport.plugin import load_plugins
from support import ROOT
from support.commands import commands

FILE = Path(__file__).with_name("surface.txt")


def modules():
    """All whose names have no part that starts with an underscore."""
    for package in sorted([ROOT / "core/graphport", *ROOT.glob("plugins/*/graphport_*")]):
        for file in sorted(package.rglob("*.py")):
            parts = file.relative_to(package.parent).with_suffix("").parts
            parts = parts[:-1] if parts[-1] == "__init__" else parts
            if not any(part.startswith("_") for part in parts):
                yield import_module(".".join(parts))


def arguments(function):
    """``0:name`` can be given by position, and ``name!`` must be given."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield "*" if each.kind == each.VAR_POSITIONAL else "**"
        elif each.name != "self":
            yield f"{place}:" * (each.kind != each.KEYWORD_ONLY) + each.name
            if each.default is each.empty:
                yield f"{each.name}!"


def of_class(name, kind):
    if issubclass(kind, enum.Enum):
        yield name, kind.__members__
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("graphport")]
    if issubclass(kind, pydantic.BaseModel):
        fields = kind.model_fields
        yield name, [*fields, *(f"{key}!" for key in fields if fields[key].is_required())]
    elif any("__init__" in vars(base) for base in ours) and inspect.isfunction(kind.__init__):
        if not (kind.__doc__ and "Made by" in kind.__doc__):
            yield name, arguments(kind.__init__)
        if not dataclasses.is_dataclass(kind):
            source = inspect.getsource(kind.__init__)
            yield name, re.findall(r"self(\.[a-z]\w*)(?=,|: | =)", source)
    if getattr(kind, "_is_protocol", False):
        yield name, [f".{each}" for each in kind.__annotations__]
    if dataclasses.is_dataclass(kind):
        yield name, [f".{f.name}" for f in dataclasses.fields(kind) if f.name[0] != "_"]
    yield name, [f".{each}!" for each in getattr(kind, "__abstractmethods__", ())]
    for member in {key for base in ours for key in vars(base)}:
        if member == "__call__" or not member.startswith(("_", "model_", "test_", "pytest_")):
            yield name, [f".{member}"]
            if inspect.isfunction(value := getattr(kind, member, None)):
                yield f"{name}.{member}", arguments(value)


def entries():
    for module in modules():
        yield module.__name__, (names := getattr(module, "__all__", ()))
        for name in names:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from of_class(full, value)
            elif inspect.isfunction(value):
                yield full, arguments(value)
    yield "hooks", [name for name in vars(hookspecs) if name.startswith("graphport_")]
    for plugin in load_plugins().plugins:
        for record in plugin.records:
            yield f"records {type(record).__name__}", [record.name]
    for name, (_, parameters) in commands().items():
        flags = [flag for each in parameters for flag in each.flags]
        flags += [f"{each.flags[0]}!" for each in parameters if each.flags and each.required]
        yield f"convert {name}".strip(), flags
        yield "convert commands", [name] * bool(name)
    for command in ("convert", "load", "tune", "dataset"):
        keywords = [name for each in load_plugins().options(command) for name in each.model_fields]
        yield f"keywords of {command}", keywords


def current():
    return {(owner, item) for owner, items in entries() for item in items}


def recorded():
    lines = (line.split(": ") for line in FILE.read_text(encoding="utf-8").splitlines())
    return {(owner, item) for owner, items in lines for item in items.split()}


def is_demand(entry):
    """Whether it is something that callers must give, which a later release may stop asking for."""
    return entry[1].endswith("!")


if __name__ == "__main__":
    owners = {}
    for owner, item in sorted(current() | {each for each in recorded() if not is_demand(each)}):
        owners.setdefault(owner, []).append(item)
    FILE.write_text("".join(f"{k}: {' '.join(v)}\n" for k, v in owners.items()), encoding="utf-8")
