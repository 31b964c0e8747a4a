"""Seeded properties of the option parsers, and of pre-processing with its inverse.

Those of the config reader are in mmconfig/test_language.py, and of NMS in vision/test_nms.py.
"""

from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from graphport.plugin import Request, RequestError, flag, load_plugins
from graphport_mmconfig._overrides import apply_override
from graphport_mmconfig._reader import parse_config
from graphport_onnx.inputs import Size
from graphport_vision import Preprocess
from graphport_vision._preprocess import make_sample, normalise, to_original

COMMANDS = ("convert", "run", "eval", "dataset", "tune", "bench", "batch")
FLAGS = list(
    dict.fromkeys(
        (options, name)
        for command in COMMANDS
        for options in load_plugins().options(command)
        for name in options.model_fields
        if not options.python_only
    )
)
PIECES = [
    *"0178x.,=-+e \0\n'[]",
    "..",
    "640",
    "9" * 30,
    "dynamic",
    "nan",
    "inf",
    "G",
    "\u0663",
    "a",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@settings(max_examples=150)
@given(TEXTS)
def test_every_flag_refuses_a_text_or_stores_what_it_read(text):
    for options, name in FLAGS:
        try:
            read = Request({name: text}).read(options)
        except RequestError as error:
            assert "--" in error.cause + error.fix, flag(name)  # noqa: PT017
        else:
            stored = read.model_dump(mode="json", include={name})
            assert Request(inherited=stored).read(options) == read, flag(name)


@given(st.lists(st.integers(1, 16384), min_size=4, max_size=4), st.sampled_from(["x", "X", " x "]))
def test_a_range_of_sizes_has_the_height_first(sides, times):
    text = "{}{x}{}..{}{x}{}".format(*sides, x=times)
    if sides[0] > sides[2] or sides[1] > sides[3]:
        with pytest.raises(ValueError, match="lower end"):
            Size.parse(text)
    else:
        size = Size.parse(text)
        assert [size.height.low, size.width.low, size.height.high, size.width.high] == sides


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)
SCALARS |= st.sampled_from(["a", "a b", "x=1", "os.system"])


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.lists(inner).map(tuple)))
def test_a_value_of_cfg_options_is_read_as_python_wrote_it(value):
    config = parse_config("model = dict(steps=[dict(scale=1), 2])", name="text")
    apply_override(config, f"model.steps.0.scale={value!r}")
    assert repr(config) == repr({"model": {"steps": [{"scale": value}, 2]}})


def choice(field):
    return st.sampled_from(get_args(Preprocess.model_fields[field].annotation))


RULES = st.builds(
    Preprocess,
    size=st.tuples(st.integers(48, 160), st.integers(48, 160)),
    varying=st.none(),
    resize=choice("resize"),
    crop_fraction=st.sampled_from([1.0, 0.875]),
    library=choice("library"),
    placement=choice("placement"),
    color_order=st.sampled_from(["RGB", "BGR"]),
    pad_value=st.just((0, 0, 255)),
    mean=st.just((10, 20, 30)),
    std=st.just((2, 3, 4)),
)


@settings(max_examples=300)
@given(RULES, st.integers(40, 250), st.integers(40, 250))
def test_each_pixel_of_the_input_leads_back_to_where_it_came_from(rule, height, width):
    """The image's blue and green are its own coordinates."""
    x, y = np.meshgrid(np.arange(width), np.arange(height))
    sample = make_sample(np.uint8(np.dstack([x, y, 0 * x + 77])), rule, rule.size)
    tensor = normalise(sample, rule)
    assert tensor.shape == (1, 3, *rule.size)
    pixels = tensor[0].transpose(1, 2, 0) * rule.std + rule.mean

    x1, y1, x2, y2 = sample["content"]
    padding = np.ones(rule.size, bool)
    padding[y1:y2, x1:x2] = False
    np.testing.assert_allclose(pixels[padding] - rule.pad_value, 0, atol=1e-3)
    content = pixels[y1:y2, x1:x2, :: 1 if rule.color_order == "BGR" else -1]
    np.testing.assert_allclose(content[..., 2], 77, atol=1e-3)

    centres = np.dstack(np.meshgrid(np.arange(x1, x2), np.arange(y1, y2))) + 0.5
    gap = np.abs(to_original(centres, sample) - 0.5 - content[..., :2]) - 1  # bytes are rounded
    # Two rules are inexact on purpose, as their origins are.
    allowed = 0.15 + 0.5 * (rule.placement == "center-half")
    if rule.resize == "fit-truncated":
        allowed += max(1, width / height)
    assert (gap * sample["scale"]).max() <= allowed
    if rule.resize.startswith("fit") and rule.crop_fraction == 1:
        assert abs((x2 - x1) / width - (y2 - y1) / height) <= 1 / min(height, width)
