import cv2
import numpy as np
import pytest

import graphport
from graphport import RequestError, VerificationError
from support import reduced
from support.running import cli, cli_json


@pytest.fixture
def chain(tmp_path):
    return reduced.chain(tmp_path / "chain.onnx")


@pytest.fixture
def arrays(tmp_path):
    return reduced.arrays(tmp_path / "arrays", x=(1, 8, 12, 12))


def outcomes(bundle):
    return {(c.backend, c.precision): c.outcome for c in bundle.manifest.tuning.candidates}


def test_the_fastest_within_the_budget_wins(chain, arrays, out, lab, monkeypatch):
    monkeypatch.setenv("LAB_CARD_SLOW", "1")  # its int8 is the quickest, and its fp32 the slowest
    bundle = graphport.tune(chain, out, images=arrays, backend="strictcard", max_drop=0.002)
    assert outcomes(bundle) == {
        ("strictcard", "int8"): "over budget",
        ("strictcard", "fp16"): "chosen",
        ("strictcard", "fp32"): "slower",
        ("onnxruntime", "fp32"): "slower",
    }
    assert bundle.verified
    assert bundle.check_files().status == "passed"
    assert (bundle.manifest.precision, bundle.manifest.source.name) == ("fp16", "chain.onnx")
    assert [backend.name for backend in bundle.manifest.backends] == ["strictcard"]
    chosen = next(c for c in bundle.manifest.tuning.candidates if c.outcome == "chosen")
    assert chosen.measured.inputs == 8  # the third that calibrates is left out
    assert [path.name for path in out.parent.iterdir() if path.name.startswith(".")] == []


@pytest.mark.long
def test_a_precision_that_gains_nothing_is_left_out(chain, arrays, out, lab, monkeypatch):
    monkeypatch.setenv("LAB_CARD_SLOW", "reduced")
    bundle = graphport.tune(chain, out, images=arrays, backend="strictcard")
    rows = [row for row in bundle.manifest.tuning.candidates if row.precision != "fp32"]
    assert bundle.manifest.precision == "fp32"
    assert [row.detail for row in rows] == ["less than 5% faster than in fp32"] * 2


def test_a_crash_is_a_row_and_the_threads_are_kept(chain, arrays, out, lab):
    backends = ("--backend", "card", "--backend", "vacc", "--backend", "onnxruntime")
    options = ("--card-mood", "segfault", "--precision", "fp32", "--threads", 1)
    report = cli("tune", chain, "--images", arrays, "-o", out, *backends, *options).stdout
    assert "SIGSEGV" in report
    assert "vamc" in report
    assert outcomes(graphport.Bundle(out)) == {
        ("onnxruntime", "fp32"): "chosen",
        ("card", "fp32"): "failed",
        ("vacc", "fp32"): "not supported",
    }
    assert cli_json("bench", out, "--runs", 1)["backends"][0]["threads"] == 1


@pytest.mark.long
def test_a_crash_does_not_take_the_other_drafts_of_its_race(chain, arrays, out, lab):
    options = {"backend": ["card", "onnxruntime"], "card_mood": "segfault"}
    bundle = graphport.tune(chain, out, images=arrays, **options)
    rows = {(c.backend, c.precision): c for c in bundle.manifest.tuning.candidates}
    assert "SIGSEGV" in rows.pop(("card", "fp32")).detail
    assert [bool(row.milliseconds) for row in rows.values()] == [True] * 3


def test_a_hanging_candidate_ends_at_the_time_limit(chain, arrays, out, lab, monkeypatch, tmp_path):
    monkeypatch.setenv("LAB_PID_FILE", str(tmp_path / "pid"))
    options = {"backend": ["card", "onnxruntime"], "precision": "fp32", "card_mood": "hang"}
    bundle = graphport.tune(chain, out, images=arrays, time_limit=12, **options)
    assert outcomes(bundle) == {("onnxruntime", "fp32"): "chosen", ("card", "fp32"): "out of time"}
    assert any("--time-limit" in text for text in bundle.manifest.notes)


def test_nothing_is_written_if_all_that_was_asked_for_misses(chain, arrays, out):
    options = {"backend": "onnxruntime", "precision": "int8", "max_drop": 0}
    with pytest.raises(VerificationError, match="onnxruntime int8: over budget"):
        graphport.tune(chain, out, images=arrays, **options)
    assert not out.exists()


@pytest.mark.long
def test_a_detectors_levers_are_tried_but_not_those_that_were_set(checkpoint, tmp_path, out):
    images = reduced.crops(tmp_path / "images")
    options = {"size": 96, "max_detections": 20, "outputs": "final", "pad_to_stride": False}
    fp32 = {"backend": "onnxruntime", "precision": "fp32"}
    plain = graphport.convert(checkpoint, tmp_path / "plain", **options)
    bundle = graphport.tune(plain, out, images=images, nms="standard", **options, **fp32)
    candidates = bundle.manifest.tuning.candidates
    assert {name for c in candidates for name in c.options} == {"select_first", "embed_preprocess"}
    assert {c.outcome for c in candidates} == {"chosen", "slower"}
    assert "data:image/jpeg" in bundle.file("report.html").read_text()
    image = cv2.imread(str(images / "3.png"))
    tuned, expected = (graphport.load(each)(image) for each in (bundle, plain))
    assert len(expected)
    np.testing.assert_allclose(tuned.boxes, expected.boxes, atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": None}, "needs inputs"),
        ({"verify": False}, "--no-verify does not apply"),
        ({"backend": "onnxruntime", "openvino_shapes": 3}, "No candidate reads --openvino-shapes"),
        ({"precision": "fp16", "full_range": True}, "No candidate reads --full-range"),
        ({"time_limit": 0}, "--time-limit"),
        ({"score_threshold": 0.5}, "does not apply"),
    ],
)
def test_bad_requests(chain, arrays, out, options, message):
    with pytest.raises(RequestError, match=message):
        graphport.tune(chain, out, **{"images": arrays, **options})
    assert not out.exists()
