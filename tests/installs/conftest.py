"""A checkout and a virtual environment, both outside the repository."""

import os
import shutil
import venv

import pytest

from installs.pips import committed_copy


@pytest.fixture
def checkout(tmp_path):
    return committed_copy(tmp_path / "check out")


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.delenv("GRAPHPORT_PIN_SIBLINGS", raising=False)
    venv.create(tmp_path / "venv", with_pip=True)
    yield tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    shutil.rmtree(tmp_path / "venv")
