"""Synthetic weights and images that any implementation can rebuild from names and shapes."""

import math
import zlib

import numpy as np

SALT = "golden/"


def _random(name):
    return np.random.RandomState(zlib.crc32((SALT + name).encode()))


def weight(key, shape, gains, logit_scale=0.0):
    last, shape = key.rsplit(".", 1)[-1], tuple(shape)
    if last == "num_batches_tracked":
        return np.array(0, np.int64)
    if last == "project":
        values = np.arange(shape[0])
    elif last in ("running_var", "scale") or (last == "weight" and len(shape) == 1):
        values = _random(key).uniform(0.7, 1.3, shape)
    elif last in ("bias", "running_mean"):
        values = 0.1 * _random(key).standard_normal(shape)
    elif last == "logit_scale":
        values = logit_scale + 0.25 * _random(key).standard_normal(shape)
    elif key == "embeddings":
        values = 0.05 * _random(key).standard_normal(shape)
    elif ".guide_fc." in key or ".guide_convs." in key:
        values = _random(key).standard_normal(shape)
    else:
        for_texts = ".text_enhancer." in key or ".text_model." in key or key.startswith("adapter.")
        gain = 1 if for_texts else gains[key.split(".")[0]]
        values = gain * _random(key).standard_normal(shape) / math.sqrt(math.prod(shape[1:]))
    if ".text_enhancer.proj." in key:
        values = 0.05 * values
    return np.asarray(values, np.float32)


def image(height, width):
    """From 0 to 1, [1, 3, height, width]."""
    fine = _random("image.fine").uniform(0, 1, (1, 3, height, width))
    coarse = _random("image.coarse").uniform(0, 1, (1, 3, -(-height // 16), -(-width // 16)))
    return 0.25 * fine + 0.75 * coarse.repeat(16, 2).repeat(16, 3)[..., :height, :width]


def text_features(count, width, name="text"):
    """Rows of length 1."""
    rows = _random(name).standard_normal((1, count, width))[0]
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def error(actual, expected):
    """The largest difference, as a share of the expected peak."""
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()
