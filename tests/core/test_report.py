"""report.html in a real browser, the manifest's schema and the raw sample."""

import base64
import html
import io
import json
import re
import shutil
import subprocess

import cv2
import jsonschema
import numpy as np
import pytest
import torch
from PIL import Image

import graphport
from support import PHOTOS, ROOT
from support.running import cli_json, run_onnx

HOSTILE = "</li><script>document.title='ran'</script><img src=//example.org/a> \"'&{{ 7*7 }}"
#: Put into a copy of the page, to say what the browser has made of it.
PROBE = """<script>addEventListener("load", () => document.body.textContent = JSON.stringify({
    title: document.title, scripts: document.scripts.length,
    verdict: verdict.innerText, checks: checks.rows.length - 1,
    labels: [...labels.children].map(each => each.textContent),
    images: [...document.images].map(each => each.naturalWidth),
    fetched: performance.getEntriesByType("resource").length,
    overflow: document.documentElement.scrollWidth - innerWidth,
}))</script>"""


def small(out, preprocess=(), **options):
    torch.manual_seed(0)
    channels = 1 if dict(preprocess).get("color_order") == "grey" else 3
    layers = torch.nn.Conv2d(channels, 2, 24), torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten()
    rule = {"size": (32, 40), "mean": (1, 20, 90), "std": (50, 60, 70), **dict(preprocess)}
    module = torch.nn.Sequential(*layers).eval()
    return graphport.convert(module, out, task="classification", preprocess=rule, **options)


def test_the_page_in_chromium(out, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("chromium is not on the PATH")
    bundle = small(out, labels=[HOSTILE, "två"])
    page = bundle.file("report.html").read_text(encoding="utf-8")
    # Without the page's own policy, so that a script or a link that got in would show.
    opened = re.sub(r'<meta http-equiv="Content-Security-Policy".*', PROBE, page, count=1)
    (file := tmp_path / "page.html").write_text(opened, encoding="utf-8")
    quiet = "gpu quic background-networking component-update sync"
    flags = ["--headless", "--no-sandbox", "--no-first-run", "--no-proxy-server"]
    flags += [f"--disable-{each}" for each in quiet.split()]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    dumped = subprocess.check_output([browser, *flags, "--dump-dom", file.as_uri()], timeout=120)
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dumped.decode(), re.S)[1]))
    assert seen.pop("overflow") <= 0
    assert seen == {
        "title": "Sequential: graphport report",
        "scripts": 1,
        "verdict": "Verified against the source, on onnxruntime.",
        "checks": len(bundle.manifest.checks),
        "labels": [HOSTILE, "två"],
        "images": [Image.open(photo).width for photo in PHOTOS for _ in range(2)],
        "fetched": 0,
    }


def test_each_picture_is_of_its_own_side(lab, checkpoint, tmp_path, detector):
    def differences(bundle):
        found = re.findall(r"base64,([^\"]+)", bundle.file("report.html").read_text())
        pictures = [np.asarray(Image.open(io.BytesIO(base64.b64decode(each)))) for each in found]
        assert (pictures[0] != np.asarray(Image.open(PHOTOS[0]))).mean() > 0.1
        return np.abs(pictures[0].astype(int) - pictures[1]).mean()

    with pytest.raises(graphport.VerificationError):
        graphport.convert(detector, tmp_path / "bad", fault="swapped_colours", keep_failed=True)
    assert differences(detector) < 0.05 < differences(graphport.Bundle(tmp_path / "bad-failed"))


def test_a_measured_loss_is_on_the_page(out):
    bundle = small(out, precision="fp16", images=PHOTOS[0].parent)
    (measured, *_), page = bundle.manifest.budget.measurements, bundle.file("report.html")
    assert f"<td>top1</td><td>{measured.before:.2f}</td>" in page.read_text()


@pytest.mark.parametrize(("form", "order"), [("planar-rgb", -1), ("planar-bgr", 1)])
def test_planar_floats_from_0_to_255_go_in(form, order, out, tmp_path):
    pixels = cv2.resize(cv2.imread(str(PHOTOS[0])), (40, 32))
    planes = pixels.transpose(2, 0, 1)[None, ::order].astype(np.float32)
    normal = ((pixels[..., ::-1] - (1, 20, 90)) / (50, 60, 70)).transpose(2, 0, 1)[None]
    plain = small(tmp_path / "plain")
    bundle = graphport.convert(plain, out, pixel_format=form)
    assert bundle.verified
    wanted = run_onnx(plain.model, normal.astype(np.float32))["scores"]
    np.testing.assert_allclose(run_onnx(bundle.model, planes)["scores"], wanted, atol=1e-5)
    with pytest.raises(graphport.RequestError, match="--pixel-format is for"):
        graphport.convert(plain, out, pixel_format=form, embed_preprocess=False)


def test_the_raw_sample_is_what_the_bare_runtime_gives(detector, out):
    graphport.convert(detector, out, raw_sample=True, embed_preprocess=True, verify=False)
    index = json.loads((out / "sample/index.json").read_text())
    inputs, outputs = (
        {
            each["name"]: np.fromfile(out / "sample" / each["file"], each["dtype"]).reshape(
                each["shape"]
            )
            for each in index[side]
        }
        for side in ("inputs", "outputs")
    )
    found = run_onnx(out / "model.onnx", inputs["images"])
    assert outputs["num_dets"] > 0
    assert outputs.keys() == found.keys()
    for name, array in outputs.items():
        np.testing.assert_allclose(array, found[name], atol=1e-4)


def test_the_published_schema_is_current_and_holds_a_manifest_to_its_form(detector):
    schema = cli_json("schema")
    published = json.loads((ROOT / "docs/reference/manifest.schema.json").read_text())
    assert schema == published, "nox -s docs writes it anew"
    manifest = json.loads(detector.file("manifest.json").read_text())
    jsonschema.validate(manifest, schema)
    assert set(manifest) == set(schema["properties"])
    manifest["description"]["preprocess"]["mean"] = "grey"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest, schema)
