"""Each page's commands, run in order as they are written.

The backend's tutorial and the lines of pip are run in tests/installs.
"""

import os
from importlib.util import find_spec

import pytest

from manual.pages import PAGES, command_lines
from manual.stand_ins import provide
from support import vamc
from support.running import cli

QUICK = ("client", "onnx", "plugins", "your-program")
#: A word of each command that needs what a test cannot have.
NOT_RUN = {
    "--trtexec-outputs": "a GPU",
    "--scheduler": "another machine",
    "mmdet:rtmdet_tiny_8xb32-300e_coco": "OpenMMLab's download server",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page in QUICK else pytest.mark.long)
        for page in PAGES
        if command_lines(page) and page != "backend"
    ],
)
def test_the_commands_of_a_page(page, tmp_path, monkeypatch):
    if page in ("tensorrt", "mmdeploy") and not (
        find_spec("tensorrt") or find_spec("tensorrt_rtx")
    ):
        pytest.skip("TensorRT is not installed")
    if page == "npus" and not os.environ.get("GRAPHPORT_RKNN_PYTHON"):
        pytest.skip("Rockchip's toolkit is not installed")
    vamc.put_on_path(tmp_path, monkeypatch)
    for words in command_lines(page):
        if not NOT_RUN.keys() & words:
            provide(page, words, tmp_path)
            assert cli(*words, cwd=tmp_path).stdout
