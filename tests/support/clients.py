"""Building and running the programs that `client` writes, and comparing them with `run`."""

import json
import os
import runpy
import sys
from itertools import pairwise

import numpy as np
import pytest
from pycocotools import mask as coco_mask

import graphport
from support.running import output_of

LANGUAGES = ("python", "cpp", "javascript")
#: Runs a script in a Python that cannot import graphport or any plugin.
WITHOUT_GRAPHPORT = """
import runpy, sys
class Refuse:
    def find_spec(self, name, *_):
        assert not name.startswith("graphport"), name
sys.meta_path.insert(0, Refuse())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_python(folder, images, status=0):
    command = sys.executable, "-c", WITHOUT_GRAPHPORT, folder / "predict.py"
    return json.loads(output_of(*command, *images, status=status))


def fed_by_client(folder, path):
    """The inputs that a Python client gives its model."""
    program, fed = runpy.run_path(str(folder / "predict.py")), {}

    class FedError(Exception):
        pass

    def run(feeds):
        fed.update(feeds)
        raise FedError

    with pytest.raises(FedError):
        program["predict"](run, program.get("read_image", str)(path))
    return fed


def replacing(name, old, new):
    """Plants a fault in a client's folder."""

    def edit(folder):
        text = (folder / name).read_text()
        assert old in text
        (folder / name).write_text(text.replace(old, new))

    return edit


def build_cpp(folder):
    prefix = os.environ.get("GRAPHPORT_CPP_PREFIX") or pytest.skip("no libraries for C++")
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_BUILD_TYPE=None"]
    settings.append("-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror -D_GLIBCXX_ASSERTIONS")
    output_of("cmake", "-S", folder, "-B", folder / "build", *settings)
    output_of("cmake", "--build", folder / "build")
    return folder / "build/predict"


def assert_same_results(entries, bundle, pixels=0.05, score=1e-4, rows=0.97):
    """``rows`` is the share of detections that must agree. Ties decide the others."""
    assert entries
    if "mask" in entries[0]:
        assert any(len(each["classes"]) > 1 for each in entries)
    with graphport.load(bundle) as predictor:
        for entry in entries:
            wanted = predictor(entry["image"]).to_json()
            assert list(entry) == ["image", *wanted]
            if "detections" in wanted:
                _same_detections(entry["detections"], wanted["detections"], pixels, score, rows)
            elif "mask" in wanted:
                _same_segments(entry, wanted)
            else:
                assert _names(entry["classes"]) == _names(wanted["classes"])
                scores = [each["score"] for each in entry["classes"]]
                assert scores == sorted(scores, reverse=True)
                sides = (_by_label(side["classes"], "score") for side in (entry, wanted))
                assert next(sides) == pytest.approx(next(sides), abs=score)


def _by_label(rows, key):
    return {each["label"]: each[key] for each in rows}


def _names(rows):
    return _by_label(rows, "name")


def _same_detections(found, wanted, pixels, score, share):
    def same(ours, theirs):
        limits = {"box": pixels, "keypoints": pixels, "score": score, "keypoint_scores": score}
        return (ours["label"], ours["name"]) == (theirs["label"], theirs["name"]) and all(
            np.abs(np.subtract(ours[key], theirs[key])).max() <= limit
            for key, limit in limits.items()
            if key in theirs
        )

    assert len(wanted) >= 3, "the model finds too little to compare"
    assert list(found[0]) == list(wanted[0])
    assert abs(len(found) - len(wanted)) <= (1 - share) * len(wanted)
    assert all(a["score"] >= b["score"] for a, b in pairwise(found))
    pairs = [(next((o for o in found if same(o, row)), None), row) for row in wanted]
    pairs = [pair for pair in pairs if pair[0]]
    assert len(pairs) >= share * len(wanted)
    if "mask" in wanted[0]:
        masks = np.array([[coco_mask.decode(side["mask"]) for side in pair] for pair in pairs])
        assert masks[:, 1].any()
        assert (masks[:, 0] != masks[:, 1]).sum() <= 0.01 * masks[:, 1].sum()


def _same_segments(found, wanted):
    assert found["mask"]["size"] == wanted["mask"]["size"]
    ours, theirs = (np.repeat(e["mask"]["labels"], e["mask"]["lengths"]) for e in (found, wanted))
    assert np.mean(ours != theirs) < 1e-3
    assert _names(found["classes"]) == _names(wanted["classes"])
    areas = _by_label(found["classes"], "pixels")
    assert areas == {label: np.sum(ours == label) for label in areas}
    assert list(areas.values()) == sorted(areas.values(), reverse=True)
