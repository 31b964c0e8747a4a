"""Photos with boxes, written in each format that people have."""

import json

import cv2
import numpy as np

import graphport
from support import PHOTOS


def photos(folder, count):
    """Parts of the built-in photos, none of them square."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for n in range(count):
        (top, left), photo = random.integers(0, 60, 2), cv2.imread(str(PHOTOS[n % len(PHOTOS)]))
        cv2.imwrite(str(folder / f"bild {n}.png"), photo[top : top + 110, left : left + 150])
    return folder


def boxes_of(bundle, folder, scatter=0.06):
    """For each image: its size, and the bundle's own larger boxes, moved a little."""
    random, found, predict = np.random.default_rng(0), {}, graphport.load(bundle)
    for path in sorted(folder.iterdir()):
        (height, width), boxes = cv2.imread(str(path)).shape[:2], predict(path).boxes[:10]
        boxes = boxes + random.normal(0, scatter, boxes.shape) * np.tile(
            np.ptp(boxes.reshape(-1, 2, 2), axis=1), 2
        )
        boxes = boxes.clip(0, [width, height] * 2).astype(float)
        found[path] = (width, height), boxes[(boxes[:, 2:] - boxes[:, :2]).min(1) > 3].tolist()
    return found


def coco(found, path, name="face"):
    images = [{"id": n, "file_name": image.name} for n, image in enumerate(found)]
    objects = [
        {"image_id": n, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for n, (_, boxes) in enumerate(found.values())
        for x1, y1, x2, y2 in boxes
    ]
    data = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": name}]}
    path.write_text(json.dumps(data))
    return path


def _each(suffix, text_of):
    def write(found, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for image, ((width, height), boxes) in found.items():
            if (text := text_of(width, height, boxes)) is not None:
                (folder / f"{image.stem}{suffix}").write_text(text)
        return folder

    return write


def _yolo(w, h, boxes, label=0):
    rows = [((a + c) / 2 / w, (b + d) / 2 / h, (c - a) / w, (d - b) / h) for a, b, c, d in boxes]
    return "".join(f"{label} {' '.join(map(str, row))}\n" for row in rows) or None


def _outlines(w, h, boxes):
    rows = [(a / w, b / h, c / w, b / h, (a + c) / 2 / w, d / h) for a, b, c, d in boxes]
    return "".join(f"0 {' '.join(map(str, row))}\n" for row in rows)


def _voc(w, h, boxes):
    ends = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = (
        f"<object><name>face</name><bndbox>{ends.format(*b)}</bndbox></object>" for b in boxes
    )
    size = f"<size><width>{w}</width><height>{h}</height></size>"
    return "\n".join(
        ['<?xml version="1.0" encoding="utf-8"?>', "<annotation>", size, *objects, "</annotation>"]
    )


def _labelme(w, h, boxes):
    shapes = [
        {"label": "face", "points": [[c, b], [a, d]], "shape_type": "rectangle"}
        for a, b, c, d in boxes
    ]
    return json.dumps(
        {"shapes": shapes, "imageWidth": w, "imageHeight": h, "imageData": None}, indent=2
    )


FORMATS = {
    "yolo": _each(".txt", _yolo),
    "outlines": _each(".txt", _outlines),
    "voc": _each(".xml", _voc),
    "labelme": _each(".json", _labelme),
}
yolo_as_class_1 = _each(".txt", lambda *each: _yolo(*each, label=1))
