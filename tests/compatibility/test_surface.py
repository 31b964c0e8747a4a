import ast
import inspect

import pytest

from compatibility import surface
from support import ROOT


@pytest.fixture(scope="module")
def current():
    return surface.current()


def test_nothing_public_is_gone(current):
    assert not {each for each in surface.recorded() - current if not surface.is_demand(each)}


def test_nothing_is_public_or_required_by_accident(current):
    assert not current - surface.recorded(), "if these are meant to stay, `nox -s docs` adds them"


def test_each_public_module_lists_its_names():
    for module in surface.modules():
        names = (name for name, value in vars(module).items() if not inspect.ismodule(value))
        defined = [name for name in names if not name.startswith(("_", "annotations"))]
        assert hasattr(module, "__all__") or not defined, module.__name__


@pytest.mark.parametrize("plugin", sorted(ROOT.glob("plugins/*/graphport_*")), ids=lambda p: p.name)
def test_our_plugins_import_only_what_outsiders_may(plugin):
    """Modules that start with an underscore belong to their own package."""
    imported = set()
    for path in plugin.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
    foreign = {n for n in imported if n.startswith("graphport") and n.split(".")[0] != plugin.name}
    assert foreign
    assert not {name for name in foreign if "._" in name}
