"""Every extra, outside the checkout. Run by `nox -s installs`; a skip says what was not run."""

import json
import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from installs.jobs import THIN_MODELS, do_main_job
from installs.pips import build_wheels, check_output, committed_copy, git_url, install, pip
from manual.pages import blocks
from support import DATA

EXTRAS = sorted(metadata.metadata("graphport").get_all("Provides-Extra"))
WITH_TORCH = {"all", "ncnn", "scrfd", "timm", "torch", "yolo-world", *THIN_MODELS}
WITH_TORCH |= {"torchvision", "transformers", "ultralytics"}
#: Here the extra itself requires it, and not the plugin.
FOR_A_CONVERTER = {"coreml", "executorch", "onnx-to-torch"}
WITH_TORCH |= FOR_A_CONVERTER
#: Their wheels are on NVIDIA's own index, which PyPI's stub fetches from.
FROM_VENDOR = ("tensorrt-cu12", "tensorrt-cu13")
TRAINING_STACK = (
    "mmcv-lite==2.0.1",
    "mmengine==0.11.0rc3",
    "mmdet==3.3.0",
    "opencv-python-headless",
)
ACROSS_PYTHONS = ("scrfd", "yolo-world", "timm", "torch", "openvino", "triton", "vacc")

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    return committed_copy(tmp_path_factory.mktemp("git") / "graphport")


@pytest.fixture(scope="session")
def wheels(repository):
    return build_wheels(repository, repository.with_name("wheels"))


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    for name in ("CC", "CXX"):
        monkeypatch.setenv(name, "false")


def given_python(name):
    return os.environ.get(name) or pytest.skip(f"not run: {name} names no Python; nox sets it")


def versions(scripts):
    return {
        each["name"]: each["version"] for each in json.loads(pip(scripts, "list", "--format=json"))
    }


def lend_torch(scripts):
    """As if the user had it. It takes gigabytes, so the environments share one copy."""
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    pythons = (scripts / "python", given_python("GRAPHPORT_TORCH_PYTHON"))
    ours, lent = (check_output(python, "-c", code).strip() for python in pythons)
    Path(ours, "torch.pth").write_text(lent)
    return versions(scripts)["torch"]


def job(extra, scripts, folder):
    folder.mkdir()
    return do_main_job(extra, scripts, folder, DATA / "format1/bundle")


@pytest.mark.parametrize("extra", EXTRAS)
def test_alone_from_wheels_and_from_git(extra, scripts, wheels, repository, tmp_path):
    torch = lend_torch(scripts) if extra in WITH_TORCH else None
    if extra == "openmmlab":
        pip(scripts, "install", "--no-compile", *TRAINING_STACK)
    try:
        pip(scripts, "install", "--no-compile", "--find-links", wheels, f"graphport[{extra}]")
    except AssertionError as error:
        if extra in FROM_VENDOR and "pypi.nvidia.com" in str(error):
            pytest.skip("not run: NVIDIA's package index cannot be reached")
        raise
    pip(scripts, "check")
    installed = versions(scripts)
    assert installed.get("torch") == torch
    requirer = "pnnx" if extra == "ncnn" else "graphport-torch"
    assert not torch or extra in FOR_A_CONVERTER or requirer in pip(scripts, "show", "torch")
    job(extra, scripts, tmp_path / "from wheels")

    pip(scripts, "uninstall", "-y", "pluggy", *(n for n in installed if n.startswith("graphport")))
    assert not install(scripts, f"graphport[{extra}] @ {git_url(repository)}")
    assert versions(scripts) == installed
    if left := job(extra, scripts, tmp_path / "from git"):
        pytest.skip(f"installed and prepared; not run: {left}")


def lowest_versions(wheels):
    """Each lower bound of ours, as a pin."""
    ours = metadata.distributions(path=list(map(str, wheels.iterdir())))
    required = [Requirement(text) for each in ours for text in each.requires]
    floors = {(r.name, s.version) for r in required for s in r.specifier if s.operator == ">="}
    # Of several bounds the lowest wins: the converters for phones need a later torch.
    lowest = dict(sorted(floors, key=lambda floor: Version(floor[1]), reverse=True))
    pins = {f"{name}=={v}{'.0' * (2 - v.count('.'))}.*" for name, v in lowest.items()}
    assert any(pin.startswith("numpy==") for pin in pins)
    return sorted(pins)


@pytest.mark.parametrize("age", ["oldest", "newest"])
def test_on_another_python(age, wheels, tmp_path):
    check_output(given_python(f"GRAPHPORT_{age.upper()}_PYTHON"), "-m", "venv", tmp_path / "venv")
    scripts, pins = tmp_path / "venv/bin", tmp_path / "pins.txt"
    pins.write_text("\n".join(lowest_versions(wheels) if age == "oldest" else ()))
    wanted = f"graphport[dask,{','.join(ACROSS_PYTHONS)}]"
    try:
        pip(scripts, "install", "--no-compile", "-c", pins, "--find-links", wheels, wanted)
        print(check_output(scripts / "python", "-V"), versions(scripts))
        pip(scripts, "check")
        for extra in ACROSS_PYTHONS:
            job(extra, scripts, tmp_path / extra)
        shutil.copytree(DATA / "format1", stored := tmp_path / "stored")
        check_output(scripts / "convert", stored / "recipe.toml", "--executor", "dask")
    finally:
        shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize(
    "platform", ["x86_64-pc-windows-msvc", "aarch64-apple-darwin", "aarch64-manylinux_2_35"]
)
def test_another_system_has_wheels_of_everything(platform, wheels):
    """By uv, since pip would read the requirements' markers for this system."""
    flags = ["--python-platform", platform, "--python-version", "3.12", "--only-binary", ":all:"]
    flags += ["--find-links", wheels, "--no-python-downloads"]
    wanted = "graphport[all]\nmmengine==0.11.0rc3"
    env = {**os.environ, "MACOSX_DEPLOYMENT_TARGET": "14.0"}
    command = (sys.executable, "-m", "uv", "pip", "compile", "-", *flags)
    resolved = check_output(*command, input=wanted, env=env)
    assert "\ntorch==" in resolved
    assert "\nopenvino==" in resolved


def test_the_readmes_first_line(checkout):
    try:
        assert "Verified" in check_output("bash", "-ec", blocks("README", "sh")[0], cwd=checkout)
    finally:
        shutil.rmtree(checkout / ".venv")
