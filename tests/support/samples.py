"""Folders of distinct images, a model with two inputs, and stored samples read by hand."""

import cv2
import h5py
import numpy as np

from support import PHOTOS, graphs


def write_images(folder, count):
    """Crops of the shipped photos, each of another size."""
    folder.mkdir(parents=True, exist_ok=True)
    photos = [cv2.resize(cv2.imread(str(photo)), (160, 120)) for photo in PHOTOS]
    paths = [folder / f"{number:03}.png" for number in range(count)]
    for number, path in enumerate(paths):
        cv2.imwrite(str(path), photos[number % len(photos)][number:, 2 * number :])
    return paths


def write_two_inputs(folder, count=3):
    """An ONNX file that takes an image and texts, and a folder of arrays for it."""
    model = graphs.write(
        folder / "two.onnx",
        """two (float[1, 2, 3] texts, float[1, 3, 8, 8] pixels) => (float[1, 2, 1] y) {
            pooled = ReduceMax <axes = [3], keepdims = 0> (pixels)
            column = ReduceMean <axes = [2]> (pooled)
            y = MatMul (texts, column)
        }""",
    )
    random = np.random.default_rng(0)
    shapes = {"texts": (1, 2, 3), "pixels": (1, 3, 8, 8)}
    feeds = [
        {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for _ in range(count)
    ]
    (folder / "arrays").mkdir()
    for number, feed in enumerate(feeds):
        np.savez(folder / f"arrays/{number}.npz", **feed)
    return model, folder / "arrays", feeds


def read_h5(path, group):
    """As mmdeploy reads it: by counting."""
    with h5py.File(path) as file:
        return [file[group][str(index)][...] for index in range(len(file[group]))]


def write_h5(path, group, arrays):
    with h5py.File(path, "w") as file:
        file.create_group(group)
        for index, array in arrays.items() if isinstance(arrays, dict) else enumerate(arrays):
            file[group][str(index)] = array
    return path


def read_npz(folder):
    samples = []
    for file in sorted(folder.iterdir()):
        with np.load(file) as arrays:
            samples.append(dict(arrays))
    return samples
