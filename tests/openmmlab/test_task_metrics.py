"""`eval` and the budget's meters, on labels that are made from each model's own results."""

import json

import cv2
import numpy as np
import pytest
from pycocotools import mask as run_lengths
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import graphport
from graphport.plugin import Request, load_plugins, open_bundle
from support import PHOTOS
from support.running import run_onnx

pytestmark = pytest.mark.filterwarnings("ignore")
SIZE = {"height": 192, "width": 256}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    paths = [folder / f"{number}.png" for number in range(3)]
    for path, photo in zip(paths, PHOTOS, strict=False):
        cv2.imwrite(str(path), cv2.resize(cv2.imread(str(photo)), (256, 192)))
    return paths


def scored(bundle, images, annotations):
    """The figures of `eval`, and the one that the budget's meter gives the same model."""
    options = {"images": images[0].parent, "annotations": annotations}
    opened = open_bundle(load_plugins(), bundle, "eval", options)
    with graphport.load(bundle) as predict:
        figures = opened.adapter.evaluate(predict)
    adapter, tallies = opened.adapter, []
    meter = opened.task.meter(adapter, Request(options))
    for path in adapter.user_inputs(Request(options), ()):
        feeds = adapter.network_feed(sample := adapter.prepare(path))
        outputs = run_onnx(bundle.file(bundle.manifest.network), *feeds.values())
        tallies.append(meter.tally(meter.label(path, sample), meter.read(outputs, feeds, sample)))
    return figures, meter.scorer(tallies)(np.ones(len(tallies)))


def coco_file(path, images, categories, annotations):
    data = {
        "info": {},
        "images": [{"id": n, "file_name": each.name, **SIZE} for n, each in enumerate(images)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(categories)],
        "annotations": [{"id": n, "iscrowd": 0, **each} for n, each in enumerate(annotations, 1)],
    }
    path.write_text(json.dumps(data))
    return path


def coco_figures(path, found, kind):
    truth = COCO(str(path))
    evaluation = COCOeval(truth, truth.loadRes(found), kind)
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    return 100 * evaluation.stats


def encoded(mask):
    runs = run_lengths.encode(np.asfortranarray(mask, np.uint8))
    return {**runs, "counts": runs["counts"].decode()}


def test_mask_ap_is_that_of_pycocotools(tiny_bundle, images, tmp_path):
    bundle, truths, found = tiny_bundle("mask-rcnn"), [], []
    for number, result in enumerate(graphport.load(bundle)(images)):
        for row, (box, mask) in enumerate(zip(result.boxes.tolist(), result.masks, strict=True)):
            entry = {"image_id": number, "category_id": int(result.labels[row])}
            found.append(
                {**entry, "score": float(result.scores[row]), "segmentation": encoded(mask)}
            )
            if row % 3 and mask.any():
                part = mask & (np.arange(256) % (row + 2) > 0)
                bbox = [*box[:2], box[2] - box[0], box[3] - box[1]]
                truths.append({**entry, "bbox": bbox, "area": 99, "segmentation": encoded(part)})
    file = coco_file(tmp_path / "a.json", images, bundle.manifest.labels, truths)
    figures, metered = scored(bundle, images, file)
    assert 1 < figures["mask AP"] < figures["AP"] < 99
    assert figures["mask AP"] == pytest.approx(coco_figures(file, found, "segm")[0], abs=0.01)
    assert metered == pytest.approx(figures["AP"], abs=0.01)


@pytest.mark.parametrize(("name", "metric"), [("rtmpose", "AR"), ("yolox-pose", "AP")])
def test_keypoint_ap_is_that_of_pycocotools(name, metric, tiny_bundle, images, tmp_path):
    bundle, truths, found = tiny_bundle(name), [], []
    random = np.random.default_rng(0)
    given = {"boxes": [20, 10, 200, 180]} if name == "rtmpose" else {}
    for number, poses in enumerate(graphport.load(bundle, **given)(images)):
        entry = {"image_id": number, "category_id": 0}
        for row, points in enumerate(poses.keypoints):
            triples = np.column_stack([points, np.ones(17)]).ravel().tolist()
            peaks = poses.keypoint_scores[row]  # mmpose ranks a given box by those above 0.2
            score = peaks[peaks > 0.2].mean() if given else poses.scores[row]
            found.append({**entry, "keypoints": triples, "score": float(score)})
            if row < 8 and row % 2 == 0:
                flags = 2 * (random.random(17) < 0.8)
                moved = np.column_stack([points + random.normal(0, 6, (17, 2)), flags])
                person = {"bbox": [20, 10, 180, 170], "area": 10_000, "num_keypoints": 9}
                truths.append({**entry, **person, "keypoints": moved.ravel().tolist()})
    file = coco_file(tmp_path / "a.json", images, ["person"], truths)
    figures, metered = scored(bundle, images, file)
    reference = coco_figures(file, found, "keypoints")
    assert 1 < figures["AP"] < 99
    assert [figures["AP"], figures["AR"]] == pytest.approx(reference[[0, 5]], abs=0.01)
    assert metered == pytest.approx(figures[metric], abs=0.01)


def test_dota_map_is_the_mean_precision_at_eleven_recalls(tiny_bundle, images, tmp_path):
    """The best box of a class is right and a second object is missed: 6 of 11 recalls are met."""
    bundle = tiny_bundle("rotated-retinanet")
    found = graphport.load(bundle)(images[0])
    corners, name = " ".join(map(str, found.corners[0].ravel())), found.names[0].replace(" ", "-")
    lines = ["gsd:0.1", f"{corners} {name} 0", f"900 900 990 900 990 950 900 950 {name} 0"]
    lines.append(f"800 800 890 800 890 850 800 850 {name} 1")  # difficult, and so not missed
    (tmp_path / "0.txt").write_text("\n".join(lines))
    figures, metered = scored(bundle, images, tmp_path)
    assert [figures["mAP"], metered] == pytest.approx([600 / 11] * 2, abs=0.01)


def test_panoptic_quality_counts_overlap_and_misses(tiny_bundle, images, tmp_path):
    """One segment is labelled. A fifth of it is given to another class, which is missed."""
    bundle = tiny_bundle("mask2former")
    found = graphport.load(bundle)(images[0])
    largest = int(np.argmax(found.areas()))
    ids, places = np.zeros((192 * 256, 3), np.uint8), np.flatnonzero(found.mask == largest)
    ids[places, 2], ids[places[::5], 2] = 1, 2
    (tmp_path / "labels").mkdir()
    cv2.imwrite(str(tmp_path / "labels/0.png"), ids.reshape(192, 256, 3))
    label, names = int(found.labels[largest]), bundle.manifest.labels
    segments = [{"id": 1, "category_id": label}, {"id": 2, "category_id": (label + 1) % len(names)}]
    annotation = {"image_id": 0, "file_name": "0.png", "segments_info": segments}
    file = coco_file(tmp_path / "labels.json", images[:1], names, [annotation])
    figures, metered = scored(bundle, images, file)
    assert [figures["PQ"], figures["RQ"], metered] == pytest.approx([40, 50, 40], abs=0.1)


def text_file(path, images, instances):
    listed = [
        {"img_path": i.name, "instances": each} for i, each in zip(images, instances, strict=False)
    ]
    path.write_text(json.dumps({"data_list": listed}))
    return path


def test_h_mean_of_text_regions(tiny_bundle, images, tmp_path):
    """One region is right, the others are ignored, and two are missed: 1 / (1 + 2 / 2)."""
    bundle = tiny_bundle("dbnet")
    first, *others = (each.ravel().tolist() for each in graphport.load(bundle)(images[0]).polygons)
    missed = {"polygon": [900, 900, 990, 900, 990, 950, 900, 950]}
    regions = [
        {"polygon": first},
        missed,
        missed,
        *({"polygon": p, "ignore": True} for p in others),
    ]
    figures, metered = scored(bundle, images, text_file(tmp_path / "a.json", images, [regions]))
    assert [figures["H-mean"], figures["precision"], metered] == pytest.approx([50, 100, 50])


def test_word_accuracy_overlooks_case_and_symbols(tiny_bundle, images, tmp_path):
    bundle = tiny_bundle("crnn")
    right, alike, wrong = (each.text for each in graphport.load(bundle)(images))
    texts = [[{"text": text}] for text in (right, f"{alike.upper()}!", f"{wrong}x")]
    figures, metered = scored(bundle, images, text_file(tmp_path / "a.json", images, texts))
    wanted = [200 / 3, 100 / 3, 200 / 3]
    assert [figures["word accuracy"], figures["exact"], metered] == pytest.approx(wanted)
