import sys
from functools import partial

import cv2
import pytest

from support import PHOTOS, graphs
from support.fake_cuda import FakeCuda, Faults
from support.fake_tensorrt import fake_machine


@pytest.fixture
def machine(monkeypatch):
    """Put a fake TensorRT of that major version, and fake GPUs, into this process."""

    return partial(fake_machine, monkeypatch)


@pytest.fixture
def no_tensorrt(monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.runtime", FakeCuda(Faults(), gpus=0).module)


@pytest.fixture
def rtx(monkeypatch, no_gpu):
    """The real TensorRT-RTX, and no GPU, whatever else this machine has."""
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    return pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def by_data(tmp_path):
    """A graph whose output has a size that depends on the data."""
    return graphs.write(
        tmp_path / "by_data.onnx",
        "m (float[n, 8] x) => (int64[2, k] y) { positive = Relu (x)  y = NonZero (positive) }",
    )


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Enough different images to calibrate with."""
    folder = tmp_path_factory.mktemp("pictures")
    for photo in PHOTOS:
        image = cv2.resize(cv2.imread(str(photo)), (160, 160))
        cv2.imwrite(str(folder / photo.name), image)
        cv2.imwrite(str(folder / f"mirrored-{photo.name}"), image[:, ::-1])
    return folder
