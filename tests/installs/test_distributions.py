"""Every distribution, built as for an index: an sdist, and a wheel from that sdist."""

import email
import sys
import tarfile
import zipfile

import pytest
from packaging.requirements import Requirement
from twine.commands.check import check

import graphport
from installs.pips import ALWAYS, check_output
from support import ROOT

PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))


@pytest.fixture(autouse=True)
def unpinned(monkeypatch):
    monkeypatch.delenv("GRAPHPORT_PIN_SIBLINGS", raising=False)


def build(folder, output, *flags):
    quick = ("--no-isolation", "--skip-dependency-check")
    check_output(sys.executable, "-m", "build", *quick, *flags, "-o", output, folder)


def wheel_files(folder):
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def sdist_files(folder):
    (sdist,) = folder.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        return {each.name.split("/", 1)[1]: archive.extractfile(each).read() for each in archive}


def dist_info(files, name):
    (content,) = (data for path, data in files.items() if path.endswith(f".dist-info/{name}"))
    return content


def siblings(metadata):
    required = map(Requirement, email.message_from_bytes(metadata).get_all("Requires-Dist"))
    return [each for each in required if each.name.startswith("graphport")]


@pytest.mark.parametrize("folder", [ROOT, *PLUGINS], ids=["core", *(p.name for p in PLUGINS)])
def test_an_sdist_and_its_wheel_are_complete_and_pin_their_siblings(folder, tmp_path):
    build(folder, tmp_path)  # it unpacks the sdist in a temporary folder, and builds from there
    assert not check([str(path) for path in tmp_path.iterdir()], strict=True)

    sdist, wheel = sdist_files(tmp_path), wheel_files(tmp_path)
    licence = (ROOT / "LICENSE").read_bytes()
    assert sdist["LICENSE"] == dist_info(wheel, "licenses/LICENSE") == licence
    assert not [name for name in sdist if name.startswith(("plugins/", "tests/"))]

    (package,) = [ROOT / "core/graphport"] if folder == ROOT else folder.glob("graphport_*")
    sources = (p for p in package.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
    packed = {name for name in wheel if ".dist-info/" not in name}
    assert packed == {path.relative_to(package.parent).as_posix() for path in sources}

    for metadata in (sdist["PKG-INFO"], dist_info(wheel, "METADATA")):
        assert f"\nVersion: {graphport.__version__}\n".encode() in metadata
        assert metadata.endswith((folder / "README.md").read_bytes())
        ours = siblings(metadata)
        pins = {(str(each.specifier), each.url) for each in ours}
        assert pins == {(f"=={graphport.__version__}", None)}
        assert ("graphport" in {each.name for each in ours}) == (folder != ROOT)


def test_from_a_checkout_each_plugin_has_an_extra_that_points_at_folders(tmp_path):
    build(ROOT, tmp_path, "--wheel")
    metadata = dist_info(wheel_files(tmp_path), "METADATA")
    ours, plugins = siblings(metadata), {path.name for path in PLUGINS}
    extras = email.message_from_bytes(metadata).get_all("Provides-Extra")
    assert plugins < set(extras)
    for extra in extras:
        urls = {each.url for each in ours if each.marker.evaluate({"extra": extra})}
        assert urls <= {path.as_uri() for path in PLUGINS}
        assert urls >= {(ROOT / "plugins" / n).as_uri() for n in {extra, *ALWAYS} & plugins}, extra


def test_from_a_checkout_a_plugin_requires_the_core_and_points_at_its_siblings(tmp_path):
    build(ROOT / "plugins/onnxruntime", tmp_path, "--wheel")
    ours = siblings(dist_info(wheel_files(tmp_path), "METADATA"))
    core, *others = sorted(ours, key=lambda each: each.name)
    assert str(core) == f"graphport=={graphport.__version__}"
    folders = (ROOT / "plugins" / name for name in ("client", "layouts", "onnx", "vision", *ALWAYS))
    assert {each.url for each in others} == {folder.as_uri() for folder in folders}
