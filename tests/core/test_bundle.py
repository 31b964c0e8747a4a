import hashlib
import json
import os

import numpy as np
import onnx
import pytest
from PIL import Image

import graphport
from support import PHOTOS
from support.running import cli, cli_json, contents, statuses


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_manifest_tells_how_the_bundle_was_made(detector, checkpoint):
    manifest = json.loads((detector.path / "manifest.json").read_text())
    assert manifest["format_version"] == 1
    assert manifest["source"]["sha256"] == sha256(checkpoint)
    on_disk = {name.as_posix() for name in contents(detector.path)} - {"manifest.json"}
    assert manifest["files"] == {name: sha256(detector.path / name) for name in on_disk}
    options = manifest["options"]
    assert options["batch"] == {"value": "dynamic", "origin": "user"}
    assert options["iou_threshold"] == {"value": 0.4, "origin": "model"}
    assert options["opset"] == {"value": 17, "origin": "default"}
    assert options["outputs"] == {"value": "final", "origin": "default"}
    assert {"graphport", "torch", "onnx", "onnxruntime", "onnxsim"} <= set(manifest["tools"])
    assert (detector.path / "labels.txt").read_text() == "face\n"
    assert str(checkpoint.parent) not in json.dumps(manifest)

    model = onnx.load(detector.model)
    carried = json.loads({entry.key: entry.value for entry in model.metadata_props}["graphport"])
    assert {"description", "labels", "inputs", "outputs"} <= set(carried)
    assert all(manifest[key] == value for key, value in carried.items())
    assert (model.ir_version, [(o.domain, o.version) for o in model.opset_import]) == (
        8,
        [("", 17)],
    )


def test_a_moved_bundle_verifies_and_is_not_changed_by_that(own_detector):
    before = contents(own_detector)
    report = cli_json("verify", own_detector)
    assert report["verified"]
    assert {"files", "network", "decode", "results", "batch"} <= {
        c["name"] for c in report["checks"]
    }
    assert contents(own_detector) == before


def test_a_changed_file_is_reported(own_detector, out):
    with (own_detector / "model.onnx").open("ab") as file:
        file.write(b"\0")
    (own_detector / "labels.txt").unlink()
    assert (
        "labels.txt is missing, model.onnx has changed"
        in cli("verify", own_detector, status=1).stderr
    )
    assert not cli_json("inspect", own_detector)["verified"]
    for use in (graphport.load, lambda path: graphport.convert(path, out)):
        with pytest.raises(graphport.RequestError, match=r"model\.onnx has changed"):
            use(own_detector)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format_version": 3}, graphport.UnavailableError, "Upgrade graphport"),
        ({"model": "../elsewhere.onnx"}, graphport.RequestError, "inside the bundle"),
        ({"files": {"/etc/passwd": ""}}, graphport.RequestError, "inside the bundle"),
        ({"files": {}}, graphport.RequestError, "does not list"),
        ({"task": "telepathy"}, graphport.UnavailableError, "No task named 'telepathy'"),
    ],
)
def test_a_manifest_that_cannot_be_used_is_explained(own_detector, change, error, message):
    path = own_detector / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(error, match=message):
        graphport.load(own_detector)


def test_the_users_images_are_checked_and_stay_out(checkpoint, tmp_path, out):
    noise = np.random.default_rng(0).integers(0, 256, (90, 70, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "private.png")
    with_own = graphport.convert(checkpoint, out, size=96, images=tmp_path / "private.png")
    without = graphport.convert(checkpoint, tmp_path / "other", size=96)
    assert "7 inputs" in with_own.manifest.checks[-2].detail
    kept = [np.load(bundle.path / "source/results.npz") for bundle in (with_own, without)]
    assert kept[0]["index"].tobytes() == kept[1]["index"].tobytes()


def test_a_bundle_is_a_source_and_hands_on_the_originals_results(detector, checkpoint, out):
    redone = graphport.convert(detector, out, outputs="decoded", embed_preprocess=True, batch=2)
    assert redone.verified
    assert statuses(redone)["source"] == "passed"
    assert redone.manifest.original_source.sha256 == sha256(checkpoint)
    assert redone.manifest.options["max_detections"].value == 100
    old, new = (np.load(bundle.path / "source/results.npz") for bundle in (detector, redone))
    assert all(np.array_equal(old[name], new[name]) for name in old)
    np.testing.assert_allclose(
        graphport.load(redone)(PHOTOS[0]).boxes,
        graphport.load(detector)(PHOTOS[0]).boxes,
        atol=0.01,
    )


def test_a_bundle_can_be_narrowed_and_given_other_thresholds(detector, tmp_path, out):
    narrow = graphport.convert(detector, out, size="96x128", batch=1, score_threshold=0.8, opset=18)
    assert narrow.verified
    assert narrow.manifest.inputs[0].shape == (1, 3, 96, 128)
    assert graphport.load(narrow)(PHOTOS[0]).scores.min() >= 0.8
    assert cli_json("verify", out)["verified"]
    for source, options in [
        (narrow, {"batch": "dynamic"}),
        (narrow, {"size": 96}),
        (detector, {"size": 320}),
    ]:
        with pytest.raises(graphport.RequestError, match="can only be narrowed"):
            graphport.convert(source, tmp_path / "wider", **options)


def test_a_bundle_whose_network_left_the_original_is_no_source(own_detector, out):
    from support.faults import changed_weight

    network, path = own_detector / "source/network.onnx", own_detector / "manifest.json"
    onnx.save(changed_weight(onnx.load(network)), network)
    manifest = json.loads(path.read_text())
    manifest["files"]["source/network.onnx"] = sha256(network)
    path.write_text(json.dumps(manifest))
    with pytest.raises(graphport.VerificationError, match="The source check failed"):
        graphport.convert(own_detector, out, score_threshold=0.7)


def test_an_earlier_bundle_is_replaced_whole(lab, plain, out):
    graphport.convert(plain, out, backend="card")
    (out / ".DS_Store").touch()
    graphport.convert(plain, out)
    assert sorted(os.listdir(out)) == [
        "labels.txt",
        "manifest.json",
        "model.onnx",
        "report.html",
        "source",
    ]
    assert sorted(os.listdir(out.parent)) == ["out", "plain.onnx"]


@pytest.mark.parametrize("name", ["notes.txt", "source/notes.txt", "drawn/a.jpg"])
@pytest.mark.parametrize("in_a_bundle", [False, True])
def test_a_folder_with_other_files_is_never_replaced(name, in_a_bundle, plain, out):
    if in_a_bundle:
        graphport.convert(plain, out)
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_text("mine")
    before = contents(out)
    with pytest.raises(graphport.RequestError, match="not part of a bundle"):
        graphport.convert(plain, out)
    assert contents(out) == before


def test_a_source_is_never_overwritten(plain, out):
    graphport.convert(plain, out)
    before = contents(out.parent)
    for source, output in [
        (out, out),
        (out / "model.onnx", out),
        (plain, plain),
        (plain, plain.parent),
    ]:
        with pytest.raises(graphport.RequestError, match="would replace the source"):
            graphport.convert(source, output)
    assert contents(out.parent) == before


def test_the_current_folder_is_filled_in_place(plain, out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    identity = out.stat().st_ino
    for _ in range(2):
        assert graphport.convert(plain, ".").check_files().status == "passed"
    assert out.stat().st_ino == identity
    assert sorted(os.listdir(out)) == [
        "labels.txt",
        "manifest.json",
        "model.onnx",
        "report.html",
        "source",
    ]


def test_a_failed_run_leaves_no_new_folders(lab, plain, tmp_path):
    with pytest.raises(graphport.GraphportError, match="on fire"):
        graphport.convert(plain, tmp_path / "a/b/out", backend="card", card_mood="raise")
    assert os.listdir(tmp_path) == ["plain.onnx"]


def test_a_bundle_with_a_fixed_batch_is_a_source_and_keeps_its_backend(lab, tmp_path, out):
    first = graphport.convert("toy:plain", tmp_path / "first", batch=2, backend="card")
    second = graphport.convert(first, out, outputs="raw")
    assert second.verified
    assert [info.name for info in second.manifest.backends] == ["card"]


def test_a_description_from_a_later_release_asks_for_an_upgrade(own_detector):
    path = own_detector / "manifest.json"
    manifest = json.loads(path.read_text())
    manifest["description"]["preprocess"]["gamma"] = 2.2
    path.write_text(json.dumps(manifest))
    with pytest.raises(graphport.UnavailableError, match=r"preprocess\.gamma(.|\n)*Upgrade"):
        graphport.load(own_detector)
