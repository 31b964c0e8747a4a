import importlib
import os
import shutil

# Before anything imports the libraries that read them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["GRAPHPORT_CACHE_MB"] = "0"  # each test does its own work, and leaves nothing behind

import pytest
from hypothesis import settings

import graphport
from support import ROOT, graphs, scrfd

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


pytest_plugins = ["graphport.testing.fixtures"]


@pytest.fixture
def site(tmp_path_factory, monkeypatch):
    """A folder on the path of this process and of the commands that it starts."""
    folder = tmp_path_factory.mktemp("site")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(ROOT / "tests")]))
    return folder


@pytest.fixture
def install(site):
    """Install a distribution, with a real entry point for the module that is named or written."""

    def install(name, *, module=None, source=None):
        info = site / f"{name.replace('-', '_')}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        if source is not None:
            module = f"{name}_{site.name}"
            (site / f"{module}.py").write_text(source)
        if module:
            (info / "entry_points.txt").write_text(f"[graphport]\n{name} = {module}\n")
        importlib.invalidate_caches()

    return install


@pytest.fixture
def lab(install):
    install("lab", module="support.lab_plugin")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def plain(tmp_path):
    """An ONNX file, the quickest source there is."""
    return graphs.write_plain(tmp_path / "plain.onnx")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """SCRFD 500M with keypoints and synthetic weights."""
    return scrfd.save(tmp_path_factory.mktemp("scrfd") / "model.pth")


@pytest.fixture(scope="session")
def detector(checkpoint):
    """A bundle of it, with free axes, that tests must not change."""
    options = {"size": "64..160", "batch": "dynamic", "max_detections": 100}
    return graphport.convert(checkpoint, checkpoint.with_name("bundle"), **options)


@pytest.fixture
def own_detector(detector, tmp_path):
    """A copy in another place, to change."""
    return shutil.copytree(detector.path, tmp_path / "moved bündle")
