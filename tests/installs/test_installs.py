"""The extras, installed with pip into fresh environments, by each route that the docs give."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from support import PHOTOS, ROOT
from support.running import cli, cli_json

pytestmark = pytest.mark.installs


def check_output(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """The distributions' files as they are now, committed to a repository of their own."""
    folder = tmp_path / "check out"
    for name in ("core", "plugins"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        check_output("git", *command, cwd=folder)
    return folder


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.delenv("GRAPHPORT_PIN_SIBLINGS", raising=False)
    venv.create(tmp_path / "venv", with_pip=True)
    yield tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    shutil.rmtree(tmp_path / "venv")


def install(scripts, *arguments, **settings):
    """Returns the siblings that pip sought on an index."""
    log = check_output(
        scripts / "python", "-m", "pip", "install", "-vv", "--no-compile", *arguments, **settings
    )
    assert "to search for versions of pluggy" in log, "the log no longer shows what pip seeks"
    return re.findall(r"to search for versions of (graphport\S*)", log)


def plugin_names(scripts):
    listing = cli_json("plugins", program=scripts / "convert")
    assert all(plugin["status"] == "ok" for plugin in listing)
    return [plugin["name"] for plugin in listing]


@pytest.mark.long
def test_from_a_checkout_the_backends_extra_runs_a_moved_bundle(
    checkout, scripts, own_detector, checkpoint, out
):
    assert not install(scripts, ".[onnxruntime]", cwd=checkout)
    check_output(scripts / "python", "-m", "pip", "check")
    assert "torch" not in check_output(scripts / "python", "-m", "pip", "list")
    assert plugin_names(scripts) == ["onnx", "onnxruntime", "vision"]
    program = scripts / "convert"
    assert cli_json("verify", own_detector, program=program)["verified"]
    there, here = (
        cli_json("run", own_detector, PHOTOS[0], **how)[0]["detections"]
        for how in ({"program": program}, {})
    )
    assert there[0]["box"] == pytest.approx(here[0]["box"], abs=0.5)
    assert cli_json(
        own_detector, "-o", out, "--backend", "onnxruntime", "--outputs", "raw", program=program
    )["verified"]
    assert "scrfd" in cli(checkpoint, "-o", out, program=program, status=2).stderr
    assert f"graphport[scrfd] @ {checkout.as_uri()}" in cli("doctor", program=program).stdout


@pytest.mark.skipif(os.name == "nt", reason="the page's commands are a POSIX shell's")
def test_the_tutorial_as_it_is_written(checkout, scripts, own_detector, tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    package, steps = tmp_path / "graphport-mnn", []
    for file, language, text in re.findall(r"(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", page, re.S):
        if "model.onnx" in text and language == "sh":
            steps.append(f"cp '{own_detector}/source/network.onnx' model.onnx\n")
        steps.append(f"cat > {file} <<'END'\n{text}END\n" if file else text)
    env = {**os.environ, "PATH": f"{scripts}:{os.environ['PATH']}", "PIP_NO_COMPILE": "0"}
    log = check_output("bash", "-ec", "".join(steps), cwd=checkout, env=env)
    assert "12 passed, 1 skipped" in log
    assert "backend:mnn" in log
    assert log.count("Verified against the source, on mnn") == 2
    program = scripts / "convert"
    assert "torch" not in check_output(scripts / "python", "-m", "pip", "list")
    assert cli_json("verify", own_detector, program=program)["verified"]
    assert "--mnn-optimize" in cli("--help", program=program).stdout
    made = cli_json(own_detector, "--backend", "mnn", "-o", package / "faces", program=program)
    assert (made["verified"], made["task"]) == (True, "detection")


@pytest.mark.long
def test_naming_the_plugins_leaves_the_runtimes_to_the_user(checkout, scripts, plain, out):
    assert not install(scripts, ".", "./plugins/onnxruntime", cwd=checkout)
    assert plugin_names(scripts) == ["onnx", "onnxruntime", "vision"]
    report = cli("doctor", program=scripts / "convert", status=1).stdout
    assert "pip install onnxruntime" in report
    assert "pip install opencv-python-headless" in report
    cli(plain, "-o", out, program=scripts / "convert", status=3)


@pytest.mark.long
def test_from_a_git_url_even_once_it_is_cached(checkout, scripts, tmp_path):
    repository = checkout.rename(tmp_path / "repository")
    url = repository.as_uri().replace("file:///", "file://localhost/")
    commit = check_output("git", "rev-parse", "HEAD", cwd=repository).strip()
    requirement = f"graphport[mmconfig] @ git+{url}@{commit}"
    for _ in range(2):
        assert not install(scripts, "--cache-dir", tmp_path / "cache", requirement)
        assert plugin_names(scripts) == ["mmconfig"]
        ours = ("graphport", "graphport-mmconfig", "pluggy")
        check_output(scripts / "python", "-m", "pip", "uninstall", "-y", *ours)
    assert not install(
        scripts,
        "--dry-run",
        "--ignore-installed",
        f"graphport[onnxruntime] @ git+{url}",
    )


@pytest.mark.long
def test_built_wheels_pin_their_siblings_and_can_be_moved(checkout, scripts, tmp_path):
    wheels, folders = tmp_path / "wheels", [checkout, *(checkout / "plugins").iterdir()]
    pinned = {**os.environ, "GRAPHPORT_PIN_SIBLINGS": "1"}
    check_output(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", wheels, *folders, env=pinned
    )
    checkout.rename(tmp_path / "gone")
    (version,) = {wheel.name.split("-")[1] for wheel in wheels.iterdir()}
    for wheel in wheels.iterdir():
        with zipfile.ZipFile(wheel) as archive:
            metadata = archive.read(
                next(n for n in archive.namelist() if n.endswith("/METADATA"))
            ).decode()
        siblings = re.findall(r"Requires-Dist: graphport[\w-]*([^;\n]*)", metadata)
        assert set(siblings) == {f"=={version}"}, wheel.name
    install(scripts, "--find-links", wheels, "graphport[mmconfig]")
    assert plugin_names(scripts) == ["mmconfig"]
    assert cli("--version", program=scripts / "graphport").stdout.split() == ["graphport", version]
