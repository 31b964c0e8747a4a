import onnx
import pytest

import graphport
from support.running import declared, operators

pytestmark = pytest.mark.usefixtures("lab")


@pytest.mark.parametrize(
    ("exporter", "opset", "ir_version"),
    [
        ("torchscript", 11, 6),
        ("torchscript", 13, 7),
        ("torchscript", 20, 9),
        ("dynamo", 18, 8),
        ("dynamo", 21, 10),
    ],
)
@pytest.mark.parametrize("simplify", [True, False])
def test_the_file_has_the_opset_and_axes_that_were_asked_for(
    exporter, opset, ir_version, simplify, out
):
    options = {"exporter": exporter, "opset": opset, "simplify": simplify}
    bundle = graphport.convert("toy:plain", out, size="dynamic", batch="1..4", **options)
    model = onnx.load(bundle.model)
    assert ([entry.version for entry in model.opset_import], model.ir_version) == (
        [opset],
        ir_version,
    )
    assert declared(bundle.model) == {
        "images": ["batch", 3, "height", "width"],
        "scores": ["batch", 4],
    }
    assert ("pass: simplify" in bundle.manifest.steps) == simplify
    assert b"toys.py" not in bundle.model.read_bytes()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("plain", {"exporter": "dynamo", "opset": 13}, "--opset 18 or higher"),
        ("plain", {"opset": 21}, "--exporter dynamo"),
        ("plain", {"opset": 99}, "is too new for"),
        ("einsum", {"opset": 11}, "aten::einsum needs opset 12"),
        ("grid_sample", {"opset": 13}, "--opset 16 or higher"),
        ("one_size", {"size": "dynamic"}, "cannot take images"),
        ("one_size", {"size": 96}, "cannot take images"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(source, options, message, out):
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(f"toy:{source}", out, **options)


def test_the_opset_rises_only_where_it_was_left_open(out):
    bundle = graphport.convert("toy:plain", out, exporter="dynamo")
    assert bundle.manifest.opset == 18
    assert "Using opset 18" in bundle.manifest.notes[0]


@pytest.mark.parametrize(
    ("source", "operator"),
    [
        ("grid_sample", "GridSample"),
        ("einsum", "Einsum"),
        ("counted", "CumSum"),
        ("first", "ArgMax"),
    ],
)
def test_such_layers_become_standard_operators(source, operator, out):
    assert operator in operators(graphport.convert(f"toy:{source}", out, simplify=False).model)


def test_an_operator_with_no_onnx_form_is_named(out):
    with pytest.raises(graphport.GraphportError, match="svd") as caught:
        graphport.convert("toy:unexportable", out)
    assert caught.value.stage == "export (torchscript)"
