"""Each mistake gets its exit status, its cause and a next step, and leaves nothing behind."""

import pytest
import torch
from hypothesis import given, strategies as st

import graphport
from graphport.plugin import Extent
from support.running import cli


@pytest.fixture(scope="module")
def files(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("bad")
    (folder / "good.pth").write_bytes(checkpoint.read_bytes())
    (folder / "cut.pth").write_bytes(checkpoint.read_bytes()[:100_000])
    (folder / "cut.onnx").write_bytes(b"\x08\x08:\xff\xff\x03abc")
    (folder / "empty.onnx").touch()
    (folder / "notes.txt").write_text("hello")
    (folder / "folder").mkdir()
    torch.save(torch.nn.Linear(2, 2).state_dict(), folder / "foreign.pth")
    return folder


@pytest.mark.parametrize(
    ("line", "status", "cause", "step"),
    [
        ("missing.pth", 2, "There is no file or folder missing.pth", "Check the path"),
        ("cut.pth", 2, "cut", "again"),
        ("foreign.pth", 2, "No installed loader knows foreign.pth", "scrfd: checkpoints of SCRFD"),
        ("foreign.pth --loader scrfd", 2, "not laid out like SCRFD's", "--config"),
        ("notes.txt", 2, "No installed loader knows", "onnx: any ONNX file"),
        ("folder", 2, "No installed loader knows", "bundle: a folder"),
        ("cut.onnx", 2, "cut short", "export it again"),
        ("empty.onnx", 2, "is empty", "copy it again"),
        (
            "good.pth --backend hailo",
            3,
            "No backend named 'hailo' is installed",
            "Install the plugin",
        ),
        ("good.pth --backend onnxruntme", 2, "No backend named", "Did you mean onnxruntime?"),
        ("good.pth --precision bf16", 2, "does not offer bf16", "fp32"),
        ("good.pth --precision int8", 2, "Calibration needs images", "--images"),
        ("good.pth --size big", 2, "--size cannot be 'big'", "480x640"),
        ("good.pth --size 640..320", 2, "starts with its lower end", "480x640"),
        ("good.pth --batch 0", 2, "--batch cannot be '0'", "1..8"),
        ("good.pth --opset 10", 2, "--opset cannot be '10'", "from 11 up"),
        ("good.pth --score-threshold nan", 2, "--score-threshold cannot be", "Lowest score"),
        ("good.pth --outputs all", 2, "'raw', 'decoded' or 'final'", "post-processing"),
        ("good.pth --sise 640", 2, "No such option", "--size"),
        ("good.pth --config missing.py", 2, "missing.py", "Give the path"),
        ("good.pth --images folder", 2, "There are no images in folder", "jpg"),
        ("docter", 2, "no command or file 'docter'", "Did you mean doctor?"),
    ],
)
def test_on_the_command_line(line, status, cause, step, files, out):
    done = cli(*line.split(), "-o", out, status=status, cwd=files)
    first, rest = done.stderr[done.stderr.index("error: ") :].split("\n", 1)
    assert cause in first
    assert step in first + rest
    assert rest.strip()
    assert not done.stdout
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("toy:plain", {"iou_threshold": 0.5}, "--iou-threshold does not apply"),
        (
            "toy:plain",
            {"config": "a.py", "trust_config": True},
            "--config, --trust-config do not apply",
        ),
        ("toy:plain", {"card_mood": "fine"}, "--card-mood does not apply"),
        ("toy:plain", {"exporter": "onnx"}, "takes onnx networks"),
        ("toy:plain", {"sise": 64}, "Did you mean 'size'"),
        ("toy:plain", {"size": 16}, "nearest that works is 32"),
        ("toy:plain", {"backend": "card", "provider": "cpu"}, "--provider does not apply"),
        (None, {"outputs": "raw"}, "--outputs does not apply"),
        (None, {"embed_preprocess": True}, "--embed-preprocess does not apply"),
        (None, {"images": "photos"}, "takes tensors and not images"),
    ],
)
def test_an_option_is_never_ignored(lab, source, options, message, plain, out):
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(source or plain, out, **options)


@pytest.mark.parametrize("command", ["verify", "eval", "run"])
def test_what_is_not_a_bundle_is_called_so(command, plain):
    more = ["a.jpg"] * (command == "run")
    assert "is not a bundle" in cli(command, plain, *more, status=2).stderr
    assert "There is no bundle" in cli(command, plain.with_name("gone"), *more, status=2).stderr


def test_a_backend_that_the_bundle_lacks(detector):
    with pytest.raises(graphport.RequestError, match="made for onnxruntime, not card"):
        graphport.load(detector, backend="card")


@given(st.text("0123456789.dynamic -x", max_size=10))
def test_an_extent_is_refused_or_reads_back_as_itself(text):
    try:
        extent = Extent.parse(text)
    except ValueError:
        return
    assert Extent.parse(str(extent)) == extent
    assert extent.low >= 1
    assert extent.covers(Extent(extent.clamp(5), extent.clamp(5)))
