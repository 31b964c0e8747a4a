"""A source that no loader knows is named, with a way to convert it that works."""

import sys
import types

import pytest
import torch
from torch import nn

import graphport

EXAMPLE = torch.rand(1, 4, generator=torch.Generator().manual_seed(0))


def refusal(source, out):
    with pytest.raises(graphport.RequestError) as caught:
        graphport.convert(source, out)
    return str(caught.value)


@pytest.mark.parametrize(
    ("file", "named", "way"),
    [
        ("model.tflite", "LiteRT", "tf2onnx"),
        ("model.ENGINE", "TensorRT engine", "that it came from"),
        ("photo.jpg", "an image", "`run`"),
        ("source/saved_model.pb", "SavedModel", "tf2onnx"),
        ("source/config.json", "Hugging Face", "optimum-cli"),
        ("source/epoch_3.pth", "a folder with models", "epoch_3.pth"),
    ],
)
def test_a_foreign_file_or_folder_is_named(file, named, way, tmp_path, out, monkeypatch):
    monkeypatch.setenv("GRAPHPORT_DISABLE_PLUGINS", "transformers")
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text('{"model_type": "vit"}')
    text = refusal(tmp_path / file.partition("/")[0], out)
    assert named in text
    assert way in text


def test_an_ultralytics_checkpoint_is_named(tmp_path, out, monkeypatch):
    kind = type("DetectionModel", (nn.Linear,), {"__module__": "ultralytics.nn.tasks"})
    with monkeypatch.context() as saving:
        for name in ("ultralytics", "ultralytics.nn", "ultralytics.nn.tasks"):
            saving.setitem(sys.modules, name, types.SimpleNamespace(DetectionModel=kind))
        torch.save({"model": kind(4, 2)}, tmp_path / "best.pt")
    monkeypatch.setenv("GRAPHPORT_DISABLE_PLUGINS", "ultralytics")
    text = refusal(tmp_path / "best.pt", out)
    assert "ultralytics.nn.tasks.DetectionModel" in text
    assert "graphport[ultralytics]" in text


@pytest.mark.filterwarnings("ignore")
def test_the_way_for_torchscript_works(tmp_path, out):
    torch.jit.trace(nn.Linear(4, 2), EXAMPLE).save(file := tmp_path / "model.pt")
    assert "torch.jit.load" in refusal(file, out)
    assert graphport.convert(torch.jit.load(file).eval(), out, example_inputs=EXAMPLE).verified


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_the_way_for_an_exported_program_works(tmp_path, out):
    torch.export.save(torch.export.export(nn.Linear(4, 2), (EXAMPLE,)), file := tmp_path / "m.pt2")
    assert "torch.export.load(path).module()" in refusal(file, out)
    assert graphport.convert(torch.export.load(file).module(), out, example_inputs=EXAMPLE).verified
