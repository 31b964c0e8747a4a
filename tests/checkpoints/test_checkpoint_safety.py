import importlib
import subprocess
import sys
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch

from graphport.plugin import RequestError
from graphport_torch import read_checkpoint

STATE = {"w": torch.ones(2)}


class Calls:
    """Unpickling this calls the function."""

    def __init__(self, function, *args):
        self.call = (function, args)

    def __reduce__(self):
        return self.call


def test_code_in_a_checkpoint_does_not_run(save_pickled, tmp_path):
    marker = tmp_path / "marker"
    payload = Calls(exec, f"open({str(marker)!r}, 'w').close()")
    path = save_pickled({"state_dict": STATE, "meta": {"payload": payload}})
    checkpoint = read_checkpoint(path)
    assert checkpoint.weights["w"].tolist() == [1, 1]
    assert checkpoint.meta["payload"].name == "builtins.exec"
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()  # the payload was live


def test_importable_class_is_not_imported(save_pickled, tmp_path, monkeypatch):
    (tmp_path / "foreign_trainer.py").write_text("class Schedule:\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    schedule = importlib.import_module("foreign_trainer").Schedule()
    schedule.rates = torch.ones(3)
    path = save_pickled({"schedule": schedule, "state_dict": STATE, "meta": {"by": schedule}})
    del sys.modules["foreign_trainer"]
    checkpoint = read_checkpoint(path)
    assert checkpoint.weights["w"].tolist() == [1, 1]
    assert checkpoint.meta["by"].name == "foreign_trainer.Schedule"
    assert "foreign_trainer" not in sys.modules


def test_reading_imports_no_torch(save_any):
    script = """
import pathlib, sys, graphport_torch
path = pathlib.Path(sys.argv[1])
print(graphport_torch.is_checkpoint(path), "numpy" in sys.modules)
print(graphport_torch.read_checkpoint(path).weights["w"].dtype, "torch" in sys.modules)
"""
    path = save_any({"w": torch.ones(2, dtype=torch.bfloat16)})
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output.splitlines() == ["True False", "bfloat16 False"]


@pytest.mark.parametrize("array", [np.array([{}, 1], object), np.zeros(1, [("a", object)])])
def test_arrays_of_objects_are_not_built(save, array):
    meta = read_checkpoint(save({"state_dict": STATE, "meta": {"array": array}})).meta
    assert meta["array"].name.endswith("multiarray._reconstruct")


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [
        (0, (5,), (1,)),
        (1, (4,), (1,)),
        (4, (), ()),
        (-1, (1,), (1,)),
        (0, (2,), (-1,)),
        (0, (2,), (2**62,)),
        (0, (2, 2), (1,)),
        (0, (2**20, 2**20), (0, 0)),
        (0, ("2",), (1,)),
    ],
)
def test_view_outside_its_storage(save_pickled, offset, shape, strides):
    storage = torch.ones(4).storage()
    rebuild = torch._utils._rebuild_tensor_v2
    tensor = Calls(rebuild, storage, offset, shape, strides, False, OrderedDict())
    with pytest.raises(RequestError, match="is damaged"):
        read_checkpoint(save_pickled({"w": tensor}))


def test_circular_and_heavily_shared_meta(save):
    circle, shared = [], []
    circle.append(circle)
    for _ in range(60):
        shared = [shared, shared]
    meta = read_checkpoint(save({"state_dict": STATE, "meta": {"a": circle, "b": shared}})).meta
    assert meta["a"][0].name == "circular reference"
    assert meta["b"][0] is meta["b"][1]


HOSTILE_PICKLES = {
    "memo index of four billion": b"\x80\x02Nr\xff\xff\xff\xff.",
    "bytes of absurd length": b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"),
    "key nested too deeply to hash": b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",
    "state set on a function": b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n}b.",
    "name from the extension registry": b"\x80\x02\x82\x01.",
}


@pytest.mark.parametrize("name", HOSTILE_PICKLES)
def test_pickle_that_attacks_the_parser(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.pth", "w") as archive:
        archive.writestr("a/data.pkl", HOSTILE_PICKLES[name])
    with pytest.raises(RequestError):
        read_checkpoint(tmp_path / "a.pth")


def test_zip_bomb(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(10**6))
    with pytest.raises(RequestError, match="implausible size"):
        read_checkpoint(tmp_path / "a.pth")
