"""New plugins as they are written. tests/installs builds one with pip."""

import os
import subprocess
import sys

import pytest

from support.running import cli


@pytest.mark.parametrize(("kind", "passed"), [("backend", 13), ("loader", 2), ("postprocessor", 2)])
def test_a_new_plugins_tests_pass(kind, passed, install, site, tmp_path):
    cli("new-plugin", kind, "my-thing", cwd=tmp_path)
    folder = tmp_path / "graphport-my-thing"
    assert 'my-thing = "graphport_my_thing.plugin"' in (folder / "pyproject.toml").read_text()
    install("my-thing", module="graphport_my_thing.plugin")
    env = {**os.environ, "PYTHONPATH": str(site), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=folder, env=env, capture_output=True, text=True
    )
    assert f"= {passed} passed in" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("runner", "a"), "There is: backend, loader"),
        (("backend", "My Card"), "small letters"),
        (("backend", "openvino"), "is taken"),
        (("backend", "a", "-o", "."), "exists already"),
    ],
)
def test_bad_input_writes_nothing(arguments, message, plain):
    assert message in cli("new-plugin", *arguments, cwd=plain.parent, status=2).stderr
    assert list(plain.parent.iterdir()) == [plain]
