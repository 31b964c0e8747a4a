"""Imports that a plugin has the command line put off."""

import builtins
import json
import sys

import pytest

import graphport
from support.running import cli, cli_json

PLUGIN = """
import json, runpy, sys
from graphport.plugin import Command, hookimpl

GRAPHPORT_API = 1
GRAPHPORT_LAZY_IMPORTS = {
    "library": ("heavy.part", "heavy.part:double", "heavy.part:Base", "heavy.moved", "absent"),
}

def run(words, shell):
    import library
    before = "heavy.part" in sys.modules
    result = library.use()
    shell.print(json.dumps([before, result]))

@hookimpl
def graphport_commands():
    yield Command(name="use", summary="Use the library.", run=run)
"""
PART = """
LIMIT = 3
def double(number): return 2 * number
class Base: pass
class Derived(Base): pass
"""


@pytest.fixture
def library(install, site):
    install("lazy", source=PLUGIN)
    (site / "heavy").mkdir()
    (site / "heavy/__init__.py").write_text("VERSION = 7")
    (site / "heavy/light.py").touch()
    (site / "heavy/part.py").write_text(PART)

    def write(statements, use):
        (site / "library.py").write_text(f"{statements}\ndef use():\n    return {use}\n")

    yield write
    for name in ("library", "heavy", "heavy.part"):
        sys.modules.pop(name, None)


def imported_at_once_and_result():
    return tuple(json.loads(cli("use").stdout))


@pytest.mark.parametrize(
    ("statements", "use"),
    [
        ("import heavy.part", "heavy.part.double(2)"),
        ("import heavy.part", "heavy.VERSION - 3"),
        ("import heavy.part as other", "setattr(other, 'LIMIT', 4) or other.LIMIT"),
        ("from heavy import light, part", "len(light.__name__) - 7 * (part.LIMIT == 3)"),
        ("from heavy.part import double\nimport copy", "copy.deepcopy(double)(2)"),
        ("from heavy.part import Base", "4 * isinstance(Base.__subclasses__()[0](), Base)"),
    ],
)
def test_a_listed_import_waits_for_its_first_use(library, statements, use):
    library(statements, use)
    assert imported_at_once_and_result() == (False, 4)


@pytest.mark.parametrize(
    ("statements", "use"),
    [
        ("from heavy.part import LIMIT, double", "double(LIMIT - 1)"),
        ("from heavy.part import *", "LIMIT + 1"),
        ("from heavy.part import Base\nclass Own(Base): pass", "len(Own.mro()) + 1"),
        ("import heavy.part, sys\nLIMIT = heavy.part.LIMIT", "sys.modules['heavy.part'].double(2)"),
    ],
)
def test_a_version_that_needs_more_gets_it_at_once(library, statements, use):
    library(statements, use)
    assert imported_at_once_and_result() == (True, 4)


@pytest.mark.parametrize("module", ["absent", "heavy.moved"])
def test_a_fallback_for_what_is_not_installed_is_taken(library, module):
    library(f"try:\n    import {module} as found\nexcept ImportError:\n    found = 4", "found")
    assert imported_at_once_and_result() == (False, 4)


def test_other_packages_get_the_module_itself(library, site):
    (site / "other.py").write_text("from heavy import part")
    library("from heavy import part\nimport other", "type(other.part).__name__")
    assert imported_at_once_and_result() == (True, "module")


def test_python_callers_get_plain_imports(library, plain, out):
    library("from heavy.part import double", "double")
    before = builtins.__import__
    graphport.convert(plain, out)
    assert builtins.__import__ is before
    assert __import__("library").use() is sys.modules["heavy.part"].double


def test_a_list_of_the_wrong_form_is_named(install):
    install("lazy", source="GRAPHPORT_API = 1\nGRAPHPORT_LAZY_IMPORTS = {'library': 'heavy'}")
    (found,) = (each for each in cli_json("plugins") if each["name"] == "lazy")
    assert "lazy imports for library" in str(found)
