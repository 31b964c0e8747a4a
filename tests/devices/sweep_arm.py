"""ncnn's build for Arm, with its default settings, under qemu. Run by `nox -s arm`."""

import os
import subprocess
from pathlib import Path

import numpy as np

import graphport
from support import recipe
from support.running import run_onnx

PROGRAM = """
import ncnn, numpy as np
assert ncnn.cpu_support_arm_asimdhp()
net = ncnn.Net()
assert net.load_param("ncnn/model.param") == net.load_model("ncnn/model.bin") == 0
with net.create_extractor() as extractor:
    images = np.load("images.npy")
    extractor.input("in0", ncnn.Mat(images, batch_index=0).clone())
    np.savez("found", *(np.array(extractor.extract(f"out{n}")[1]) for n in range(3)))
"""


def largest_error(bundle):
    """Against ONNX Runtime on this machine."""
    root, folder = Path(os.environ["GRAPHPORT_ARM_ROOT"]), bundle.path
    images = np.random.default_rng(0).standard_normal((1, 3, 96, 96), np.float32)
    np.save(folder / "images.npy", images)
    qemu = [root / "usr/bin/qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", root]
    command = [*qemu, root / "usr/bin/python3.11", "-c", PROGRAM]
    subprocess.run(command, cwd=folder, env={"PYTHONPATH": str(root / "site")}, check=True)
    pairs = np.load(folder / "found.npz").values(), run_onnx(folder / "model.onnx", images).values()
    return max(recipe.error(a.reshape(b.shape), b) for a, b in zip(*pairs, strict=True))


def test_the_file_keeps_it_from_computing_in_fp16(detector, out):
    bundle = graphport.convert(detector.path, out, backend="ncnn", size=96, batch=1)
    assert largest_error(bundle) < 1e-4
    param = out / "ncnn/model.param"
    param.write_text(param.read_text().replace(" 31=7", ""))
    assert largest_error(bundle) > 1e-3
