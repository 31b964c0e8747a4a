"""Work that cannot fit in memory is refused before the network runs, with what would fit."""

import re
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import graphport
from support import graphs

OPTIONS = {"task": "classification", "preprocess": {"size": 64, "mean": [120] * 3, "std": [60] * 3}}


@pytest.fixture
def machine(monkeypatch):
    def with_memory(size):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=size))
        monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))

    return with_memory


def wide():
    """It holds two maps of 256 channels at the input's size: 2 KiB for each pixel."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 256, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(256, 4)).eval()


def test_a_size_that_no_machine_holds_is_refused(out):
    with pytest.raises(graphport.RequestError, match=r"needs at least 55\d\.\d GB of memory"):
        graphport.convert(wide(), out, size=16384, **OPTIONS)
    assert not out.exists()


@pytest.mark.parametrize(
    ("asked", "advised"),
    [({"size": 512}, {"size"}), ({"batch": 64}, {"batch"}), ({"size": 512, "batch": 2}, None)],
)
def test_the_advice_fits(machine, out, asked, advised):
    machine(10**8)
    with pytest.raises(graphport.RequestError, match=r"This machine has 0\.1 GB") as refusal:
        graphport.convert(wide(), out, **asked, **OPTIONS)
    advice = dict(re.findall(r"--(\w+) ([\dx]+)", refusal.value.fix))
    assert set(advice) == (advised or set(asked))
    assert graphport.convert(wide(), out, **asked | advice, **OPTIONS).verified


def test_work_that_just_fits_is_not_refused(machine, out):
    machine(2200 * 128**2)
    assert graphport.convert(wide(), out, size=128, **OPTIONS).verified


def test_weights_that_do_not_fit_are_refused(machine, out):
    machine(10**4)
    with pytest.raises(graphport.RequestError, match="The weights take"):
        graphport.convert(wide(), out, **OPTIONS)


def test_an_onnx_file_is_refused_too(machine, tmp_path, out):
    machine(10**9)
    text = """g (float[1, 20000, 64] x) => (float[1, 20000, 64] y) {
        turned = Transpose <perm = [0, 2, 1]> (x)
        pairs = MatMul (x, turned)
        y = MatMul (pairs, x)
    }"""
    source = graphs.write(tmp_path / "attention.onnx", text)
    with pytest.raises(graphport.RequestError, match=r"at least 1\.6 GB"):
        graphport.convert(source, out)
