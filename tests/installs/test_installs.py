"""The extras, installed with pip into fresh environments, by each route that the docs give."""

import os
import re
import zipfile

import pytest

from installs.pips import ALWAYS, build_wheels, check_output, git_url, install, pip
from support import PHOTOS, ROOT, reduced
from support.running import cli, cli_json

pytestmark = pytest.mark.installs


def plugin_names(scripts):
    """Those beyond the ones that every installation has."""
    listing = cli_json("plugins", program=scripts / "convert")
    assert all(plugin["status"] == "ok" for plugin in listing)
    names = [plugin["name"] for plugin in listing]
    assert set(ALWAYS) <= set(names)
    return [name for name in names if name not in ALWAYS]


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
    page = (ROOT / "docs/extend/backend.md").read_text(encoding="utf-8")
    package, steps = tmp_path / "graphport-iree", []
    source = reduced.chain(tmp_path / "chain.onnx")
    for file, language, text in re.findall(r"(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", page, re.S):
        if "model.onnx" in text and language == "sh":
            steps.append(f"cp '{source}' model.onnx\n")
        steps.append(f"cat > {file} <<'END'\n{text}END\n" if file else text)
    env = {**os.environ, "PATH": f"{scripts}:{os.environ['PATH']}", "PIP_NO_COMPILE": "0"}
    log = check_output("bash", "-ec", "".join(steps), cwd=checkout, env=env)
    assert "10 passed, 3 skipped" in log
    assert "backend:iree" in log
    assert log.count("Verified against the source, on iree") == 2
    program = scripts / "convert"
    assert "torch" not in check_output(scripts / "python", "-m", "pip", "list")
    assert cli_json("verify", own_detector, program=program)["verified"]
    assert "--iree-cpu" in cli("--help", "iree", program=program).stdout
    flags = ("--backend", "iree", "--size", 64, "--batch", 1, "-o", package / "faces")
    made = cli_json(own_detector, *flags, program=program)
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
def test_an_editable_core_meets_the_requirement_of_its_plugins(checkout, scripts):
    assert not install(scripts, "-e", ".[triton]", "./plugins/mmconfig", cwd=checkout)
    assert plugin_names(scripts) == ["mmconfig", "triton"]
    code = "import graphport; print(graphport.__file__)"
    assert check_output(scripts / "python", "-c", code).startswith(str(checkout))


@pytest.mark.long
def test_from_a_git_url_even_once_it_is_cached(checkout, scripts, tmp_path):
    repository = checkout.rename(tmp_path / "repository")
    url = git_url(repository)
    commit = check_output("git", "rev-parse", "HEAD", cwd=repository).strip()
    requirement = f"graphport[mmconfig] @ {url}@{commit}"
    for _ in range(2):
        assert not install(scripts, "--cache-dir", tmp_path / "cache", requirement)
        assert plugin_names(scripts) == ["mmconfig"]
        ours = ("graphport", "pluggy", *(f"graphport-{name}" for name in ("mmconfig", *ALWAYS)))
        check_output(scripts / "python", "-m", "pip", "uninstall", "-y", *ours)
    assert not install(
        scripts,
        "--dry-run",
        "--ignore-installed",
        f"graphport[onnxruntime] @ {url}",
    )


@pytest.mark.long
def test_built_wheels_pin_their_siblings_and_can_be_moved(checkout, scripts, tmp_path):
    wheels = build_wheels(checkout, tmp_path / "wheels")
    ours = list(wheels.iterdir())
    pip(scripts, "download", "-d", wheels, ".[mmconfig]", cwd=checkout)
    checkout.rename(tmp_path / "gone")
    (version,) = {wheel.name.split("-")[1] for wheel in ours}
    for wheel in ours:
        with zipfile.ZipFile(wheel) as archive:
            metadata = archive.read(
                next(n for n in archive.namelist() if n.endswith("/METADATA"))
            ).decode()
        siblings = re.findall(r"Requires-Dist: graphport[\w-]*([^;\n]*)", metadata)
        assert set(siblings) == {f"=={version}"}, wheel.name
    install(scripts, "--no-index", "--find-links", wheels, "graphport[mmconfig]")
    assert plugin_names(scripts) == ["mmconfig"]
    assert cli("--version", program=scripts / "graphport").stdout.split() == ["graphport", version]
