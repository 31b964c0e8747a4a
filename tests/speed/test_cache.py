"""Through the command line, since the cache distrusts modules newer than its process."""

import os
import subprocess
import zipfile

import numpy as np
import pytest

from support import graphs, reduced, scrfd
from support.running import PROGRAM, cli, cli_json, contents, run_onnx

HIT = "the bundle and its checks come from the cache"
SCALED = """g (float[1, 2] x) => (float[1, 2] y) {{
    k = Constant <value = float {{{}}}> ()
    y = Mul (x, k)
}}"""


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHPORT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GRAPHPORT_CACHE_MB")
    return tmp_path / "cache"


def test_a_repeat_is_served_and_a_changed_source_or_option_is_not(tmp_path, out):
    source = graphs.write(tmp_path / "scaled.onnx", SCALED.format(2.0))
    assert HIT not in cli(source, "-o", out).stderr
    assert HIT in cli(source, "-o", tmp_path / "again").stderr
    assert contents(tmp_path / "again") == contents(out)
    assert HIT not in cli(source, "-o", out, "--opset", 14).stderr
    assert HIT not in cli(source, "-o", out, "--no-cache").stderr

    before = source.stat()
    graphs.write(source, SCALED.format(3.0))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert source.stat().st_size == before.st_size
    assert HIT not in cli(source, "-o", out).stderr
    assert run_onnx(out / "model.onnx", np.ones((1, 2), np.float32))["y"].tolist() == [[3, 3]]


def test_changed_inputs_are_not_served(tmp_path, out):
    source, shape = reduced.chain(tmp_path / "chain.onnx"), (1, 8, 12, 12)
    images = reduced.arrays(tmp_path / "arrays", x=shape)
    command = (source, "-o", out, "--precision", "int8", "--images", images)
    cli(*command)
    first = (out / "model.onnx").read_bytes()
    assert HIT in cli(*command).stderr
    reduced.arrays(images, gain=2, x=shape)
    assert HIT not in cli(*command).stderr
    assert (out / "model.onnx").read_bytes() != first


@pytest.mark.long
def test_the_network_is_kept_until_a_base_of_its_config_changes(tmp_path, out):
    checkpoint, base = scrfd.save(tmp_path / "model.pth"), tmp_path / "base.py"
    base.write_text(scrfd.config_text(scrfd.model_config()))
    (tmp_path / "config.py").write_text("_base_ = 'base.py'\n")
    command = (checkpoint, "-o", out, "--config", tmp_path / "config.py", "--size", 64)
    assert "export (" in cli(*command).stderr
    other = cli(*command, "--outputs", "raw").stderr
    assert "export (" not in other
    assert "verify (" in other
    base.write_text(base.read_text() + "note = 1\n")
    assert "export (" in cli(*command).stderr


def test_a_changed_plugin_is_not_served(plain, out, install, site):
    install("idle", source="GRAPHPORT_API = 1\n")
    cli(plain, "-o", out, fresh=True)
    assert HIT in cli(plain, "-o", out, fresh=True).stderr
    next(site.glob("idle_*.py")).write_text("GRAPHPORT_API = 1  # edited\n")
    assert HIT not in cli(plain, "-o", out, fresh=True).stderr


def test_damaged_entries_are_rebuilt(plain, out, store):
    cli(plain, "-o", out)
    good = (out / "model.onnx").read_bytes()
    for entry in store.iterdir():
        data = entry.read_bytes()
        whole = "bundle/model.onnx" in zipfile.ZipFile(entry).namelist()
        entry.write_bytes(data.replace(good, good[::-1]) if whole else data[:100])
    log = cli(plain, "-o", out).stderr
    assert log.count("cannot be used") == 2
    assert (out / "model.onnx").read_bytes() == good
    assert HIT in cli(plain, "-o", out).stderr


@pytest.mark.long
def test_runs_at_once_share_it(plain, tmp_path):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    runs = [subprocess.Popen([PROGRAM, plain, "-o", tmp_path / f"{n}"], **quiet) for n in range(3)]
    assert [run.wait() for run in runs] == [0, 0, 0]
    assert cli_json("cache")["entries"] == 2
    assert HIT in cli(plain, "-o", tmp_path / "last", fresh=True).stderr


def test_the_limit_and_clearing_spare_other_files(plain, out, store, monkeypatch):
    cli(plain, "-o", out)
    (store / "stage-notes.txt").write_text("mine")
    held = cli_json("cache")["bytes"]
    monkeypatch.setenv("GRAPHPORT_CACHE_MB", str(1.3 * held / 1e6))
    cli(plain, "-o", out, "--opset", 14)
    assert 0 < cli_json("cache")["bytes"] <= 1.3 * held
    assert cli_json("cache", "--clear")["entries"] == 0
    assert [path.name for path in store.iterdir()] == ["stage-notes.txt"]
    monkeypatch.setenv("GRAPHPORT_CACHE_MB", "lots")
    assert "GRAPHPORT_CACHE_MB" in cli("cache", status=2).stderr


def test_more_inputs_behind_a_link_are_not_served(tmp_path, out):
    source, shape = reduced.chain(tmp_path / "chain.onnx"), (1, 8, 12, 12)
    (images := tmp_path / "images").mkdir()
    (images / "link").symlink_to(reduced.arrays(tmp_path / "elsewhere", 2, x=shape))
    cli(source, "-o", out, "--images", images)
    assert HIT in cli(source, "-o", out, "--images", images).stderr
    reduced.arrays(tmp_path / "third", 1, x=shape).joinpath("0.npz").rename(images / "link/2.npz")
    assert HIT not in cli(source, "-o", out, "--images", images).stderr
