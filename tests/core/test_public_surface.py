import ast

import pytest

from support import ROOT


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
