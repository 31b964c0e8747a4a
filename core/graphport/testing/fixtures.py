"""pytest fixtures. Name this module in ``pytest_plugins``, or import the fixture."""

import os
from collections.abc import Callable
from importlib import invalidate_caches

import pytest

__all__ = ["register_plugin"]


@pytest.fixture
def register_plugin(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Callable[[str, str], None]:
    """``register_plugin(name, module)`` installs a plugin until the test ends.

    ``module`` is the name of its module of hooks. Commands that the test starts find it too.
    """
    site = tmp_path_factory.mktemp("plugins")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)

    def register(name: str, module: str) -> None:
        info = site / f"{name.replace('-', '_')}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[graphport]\n{name} = {module}\n")
        invalidate_caches()

    return register
