import pytest

import graphport
from support import PHOTOS
from support.running import cli, cli_json


def test_a_detector_is_timed_in_parts_on_the_given_images(detector):
    options = ("--runs", 1, "--warmup", 1, "--batch", 2, "--size", "64x96", "--threads", 1)
    (timing,) = cli_json("bench", detector.path, *PHOTOS[:3], *options)["backends"]
    assert (timing["runs"], timing["warmup"], timing["batch"], timing["threads"]) == (1, 2, 2, 1)
    assert timing["shapes"] == ["1x3x64x96"]
    medians = {part: each["median"] for part, each in timing["latency_ms"].items()}
    total = medians.pop("total")
    assert list(medians) == ["preprocess", "network", "postprocess"]
    assert sum(medians.values()) == pytest.approx(total, abs=1e-3)
    assert timing["inputs_per_second"] == pytest.approx(2000 / total, abs=0.1, rel=1e-3)
    assert "peak_memory_mb" in timing


def test_each_backend_has_its_timing_or_its_reason(plain, out, lab, monkeypatch):
    graphport.convert(plain, out, backend=["onnxruntime", "card"])
    monkeypatch.setenv("LAB_LACKS", "card")
    report = cli("bench", out, "--runs", 3).stdout
    assert "3 after 5 to warm up" in report
    assert "There is no card here." in report
    assert "Get a card" in cli("bench", out, "--backend", "card", status=3).stderr


def test_any_onnx_file_is_timed_and_nothing_is_left(plain, tmp_path):
    done = cli("bench", plain.name, "--runs", 2, cwd=tmp_path)
    assert "1x3x" in done.stdout or "2x3x" in done.stdout
    assert "not a bundle" in done.stderr
    assert list(tmp_path.iterdir()) == [plain]


def test_a_batch_that_the_bundle_does_not_take(plain, out):
    graphport.convert(plain, out, batch=1)
    assert "takes a batch of 1, not 4" in cli("bench", out, "--batch", 4, status=2).stderr
