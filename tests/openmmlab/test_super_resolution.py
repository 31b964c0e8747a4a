"""Thin versions of mmagic's upscalers, against their generators and the textbook metrics."""

import base64
import sys

import cv2
import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

import graphport
from support import PHOTOS
from support.openmmlab import seeded_checkpoint
from support.reduced import crops
from support.running import cli, cli_json, declared, statuses

pytestmark = pytest.mark.filterwarnings("ignore")

EDSR = "edsr/edsr_x2c64b16_1xb16-300k_div2k.py"
REAL_ESRGAN = "real_esrgan/realesrgan_c64b23g32_4xb12-lr1e-4-400k_df2k-ost.py"
THIN = {"model.generator.mid_channels": 8, "model.generator.num_blocks": 1}
SPOILER = """
from graphport.plugin import Pass, hookimpl

GRAPHPORT_API = 1

def spoil(graph, conversion):
    node = [each for each in graph.graph.node if each.op_type == {found!r}][-1]
    node.op_type = {put!r}
    return graph

@hookimpl
def graphport_passes():
    yield Pass(name="spoil", summary="changes an operator", run=spoil)
"""


def seeded(folder, config, overrides):
    return seeded_checkpoint(folder / "m.pth", "mmagic", config, overrides, "super-resolution")


@pytest.fixture(scope="module")
def edsr(tmp_path_factory):
    return seeded(tmp_path_factory.mktemp("edsr"), EDSR, THIN)


@pytest.fixture(scope="module")
def bundle(edsr):
    return graphport.convert(edsr, edsr.with_name("bundle"), batch="dynamic")


@pytest.fixture
def photo():
    return cv2.imread(str(PHOTOS[0]))[100:137, 150:200]


def own_levels(checkpoint, image, part="generator"):
    from mmagic.registry import MODELS
    from mmengine import Config

    stored = torch.load(checkpoint)
    network = MODELS.build(Config.fromstring(stored["meta"]["cfg"], ".py").model.generator)
    weights = {key.partition("."): value for key, value in stored["state_dict"].items()}
    network.load_state_dict({key[2]: value for key, value in weights.items() if key[0] == part})
    with torch.no_grad():
        output = network(torch.from_numpy(image[..., ::-1] / 255).float().permute(2, 0, 1)[None])
    return (255 * output[0].permute(1, 2, 0).numpy()[..., ::-1]).clip(0, 255)


def test_any_size_gives_the_generators_image_alone_and_beside_a_blank(edsr, bundle, photo):
    assert set(statuses(bundle).values()) == {"passed"}
    assert "diffusers" not in sys.modules
    images = [photo, np.zeros_like(photo)]
    with graphport.load(bundle) as predict:
        for image, result in zip(
            images * 2, [*predict(images), *map(predict, images)], strict=True
        ):
            assert result.image.dtype == np.uint8
            np.testing.assert_allclose(result.image, own_levels(edsr, image), atol=0.51)
    assert own_levels(edsr, photo).std() > 10


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"outputs": "raw", "embed_preprocess": True}, "upscaled"),
        ({"outputs": "decoded"}, "levels"),
        pytest.param({"backend": "openvino"}, "pixels", marks=pytest.mark.long),
    ],
)
def test_a_bundle_changes_form(edsr, bundle, photo, out, options, name):
    again = graphport.convert(bundle.path, out, **options)
    assert again.verified
    assert statuses(again)["source"] == "passed"
    assert list(declared(again.model)) == ["images", name]
    image = graphport.load(again)(photo).image
    np.testing.assert_allclose(image, own_levels(edsr, photo), atol=0.51)


def test_one_size_pads_a_smaller_image_and_refuses_a_larger(edsr, bundle, photo, out):
    predict = graphport.load(graphport.convert(bundle.path, out, size="40x56"))
    padded = np.pad(photo, [(0, 3), (0, 6), (0, 0)], mode="edge")
    np.testing.assert_allclose(predict(photo).image, own_levels(edsr, padded)[:74, :100], atol=0.51)
    with pytest.raises(graphport.RequestError, match="is 41x20, which an input of 40x56 cannot"):
        predict(np.zeros((41, 20, 3), np.uint8))


@pytest.mark.parametrize(
    ("found", "put", "check"),
    [("Round", "Floor", "results"), ("Relu", "Abs", "network")],
)
def test_a_spoilt_graph_fails(bundle, install, out, found, put, check):
    install("spoiler", source=SPOILER.format(found=found, put=put))
    with pytest.raises(graphport.VerificationError, match=f"The {check} check failed") as failure:
        graphport.convert(bundle.path, out)
    assert " at 64x64" in str(failure.value)  # a whole photo can take minutes


def test_run_writes_and_prints_the_whole_image(bundle, photo, tmp_path):
    cv2.imwrite(str(path := tmp_path / "small.png"), photo)
    (found,) = cli_json("run", bundle.path, path, "--draw", tmp_path / "large")
    result = graphport.load(bundle)(path)
    printed = cv2.imdecode(np.frombuffer(base64.b64decode(found["png"]), np.uint8), 1)
    np.testing.assert_array_equal(printed, result.image)
    np.testing.assert_array_equal(cv2.imread(str(tmp_path / "large/small.png")), result.image)
    assert result.lines() == ["37x50 upscaled to 74x100"]


def textbook_scores(first, second):
    def mean(values):
        return gaussian_filter(values, 1.5, radius=5, axes=(0, 1))[5:-5, 5:-5]

    a, b = mean(first), mean(second)
    spreads = mean(first**2) - a**2, mean(second**2) - b**2
    above = (2 * a * b + 6.5025) * (2 * (mean(first * second) - a * b) + 58.5225)
    ssim = above / ((a**2 + b**2 + 6.5025) * (sum(spreads) + 58.5225))
    return {"PSNR": cv2.PSNR(first, second), "SSIM": 100 * ssim.mean(), "images": 1}


@pytest.fixture
def labelled(bundle, photo, tmp_path):
    """Folders named as in DIV2K; the result; and a full-size image with a row to spare."""
    small, large = tmp_path / "small", tmp_path / "large"
    small.mkdir()
    large.mkdir()
    given = graphport.load(bundle)(photo).image
    wanted = cv2.blur(np.pad(given, [(0, 1), (0, 0), (0, 0)]), (3, 3))
    cv2.imwrite(str(small / "0801x2.png"), photo)
    cv2.imwrite(str(large / "0801.png"), wanted)
    return ("--images", small, "--annotations", large), given, wanted[:-1]


def test_eval_leaves_out_the_configs_border(bundle, labelled):
    folders, *images = labelled
    expected = textbook_scores(*(np.float64(image[2:-2, 2:-2]) for image in images))
    assert cli_json("eval", bundle.path, *folders) == pytest.approx(expected)
    cv2.imwrite(str(folders[3] / "0801.png"), images[1][:60])
    said = " ".join(cli("eval", bundle.path, *folders, status=2).stderr.split())
    assert "is 60x100, but its small image gives 74x100" in said


@pytest.mark.long
def test_eval_scores_luma_where_the_config_does(edsr, labelled, out):
    from mmcv import bgr2ycbcr

    folders, *images = labelled
    asked = ["test_evaluator.0.metrics.0.convert_to=Y", "test_evaluator.0.metrics.0.crop_border=0"]
    graphport.convert(edsr, out, cfg_options=asked)
    lumas = (np.float64(bgr2ycbcr(np.float32(each) / 255, y_only=True)) * 255 for each in images)
    assert cli_json("eval", out, *folders) == pytest.approx(textbook_scores(*lumas), abs=1e-3)


@pytest.mark.parametrize("with_labels", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_budget_sees_parts_of_images_that_the_graph_cannot_hold(
    bundle, tmp_path, out, with_labels
):
    options = {"images": [crops(tmp_path / "small")], "size": 32}
    if with_labels:
        options["annotations"] = tmp_path / "large"
        options["annotations"].mkdir()
        for path in options["images"][0].iterdir():
            image = cv2.imread(str(path))
            top, left = ((side - 32) // 2 for side in image.shape[:2])
            part = graphport.load(bundle)(image[top : top + 32, left : left + 32]).image
            large = np.zeros_like(image).repeat(2, 0).repeat(2, 1)
            large[2 * top :, 2 * left :][:64, :64] = part ^ 8  # 30.07 dB
            cv2.imwrite(str(options["annotations"] / path.name), large)
    reduced = graphport.convert(bundle.path, out, precision="int8", max_drop=5, **options)
    assert reduced.verified
    measured = reduced.manifest.budget.measurements[0]
    assert measured.before == pytest.approx(30.07 if with_labels else 35, abs=0.01)
    assert 0 < measured.drop < 5


@pytest.mark.long
@pytest.mark.parametrize("scale", [4, 2])
def test_real_esrgan_predicts_with_its_averaged_generator(tmp_path, photo, out, scale):
    thin = THIN | {"model.generator.growth_channels": 4, "model.generator.upscale_factor": scale}
    checkpoint = seeded(tmp_path, REAL_ESRGAN, thin | {"model.discriminator.mid_channels": 4})
    converted = graphport.convert(checkpoint, out)
    assert converted.verified
    even = np.pad(photo, [(0, scale == 2), (0, 0), (0, 0)], mode="edge")
    averaged, last = (own_levels(checkpoint, even, part) for part in ("generator_ema", "generator"))
    image = graphport.load(converted)(photo).image
    np.testing.assert_allclose(image, averaged[: 37 * scale], atol=0.51)
    assert np.abs(averaged - last).mean() > 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.generator.type=SwinIRNet", "SwinIRNet is not supported"),
        ("model.data_preprocessor.pad_size_divisor=8", "data preprocessor is not supported"),
        ("test_dataloader.0.dataset.pipeline.0.to_y_channel=True", "not load images in colour"),
        ("test_dataloader.0.dataset.pipeline.1.type=Flip", "step Flip is not supported"),
    ],
)
def test_what_the_graph_would_not_do_is_refused(edsr, out, change, message):
    with pytest.raises(graphport.RequestError, match=message):
        graphport.convert(edsr, out, cfg_options=[change])
