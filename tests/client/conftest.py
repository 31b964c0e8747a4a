import json
import os
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import cv2
import pytest
from playwright.sync_api import sync_playwright

from support import PHOTOS
from support.clients import build_cpp, run_python
from support.running import cli, output_of

ESLINT = Path(__file__).with_name("eslint.config.mjs")


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Wide and tall, larger and smaller than any input, and with odd sides."""
    folder = tmp_path_factory.mktemp("photos")
    sizes = {"wide.jpg": (301, 173), "tall.png": (110, 257), "small.png": (29, 21)}
    for (name, size), photo in zip(sizes.items(), PHOTOS, strict=False):
        pixels = cv2.resize(cv2.imread(str(photo)), size, interpolation=cv2.INTER_AREA)
        cv2.imwrite(str(folder / name), pixels)
    return [folder / name for name in sizes]


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    """Opens a file of the tests' folder in Chromium, from a server on this machine."""
    os.environ.get("GRAPHPORT_NODE_MODULES") or pytest.skip("no onnxruntime-web")
    program = shutil.which("chromium") or pytest.skip("chromium is not on the PATH")
    root = tmp_path_factory.getbasetemp()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=root))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    home = f"http://127.0.0.1:{server.server_port}/"
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=flags).new_page()
        page.set_default_timeout(120_000)
        asked = []
        page.on("request", lambda request: asked.append(request.url))

        def open_file(path):
            page.goto(home + path.relative_to(root).as_posix())
            return page

        yield open_file
        server.shutdown()
    assert all(url.startswith((home, "blob:", "data:")) for url in asked)


class Python:
    def __init__(self, folder, request):
        self.folder = folder
        lint = "check", "--isolated", "--no-cache", "--select", "E4,E7,E9,F"
        output_of(sys.executable, "-m", "ruff", *lint, folder)

    def run(self, images, status=0):
        return run_python(self.folder, images, status)

    def self_test(self, status=0):
        return output_of(sys.executable, self.folder / "self_test.py", status=status)


class Cpp:
    def __init__(self, folder, request):
        self.folder, self.program = folder, build_cpp(folder)

    def run(self, images, status=0):
        return json.loads(output_of(self.program, *images, status=status))

    def self_test(self, status=0):
        return output_of(sys.executable, self.folder / "self_test.py", self.program, status=status)


class JavaScript:
    def __init__(self, folder, request):
        self.folder, self.open = folder, request.getfixturevalue("open_page")
        if not (modules := folder / "node_modules").exists():
            modules.symlink_to(os.environ["GRAPHPORT_NODE_MODULES"])
        output_of(modules / ".bin/eslint", "-c", shutil.copy(ESLINT, folder), ".", cwd=folder)

    def run(self, images):
        self.page, entries = self.open(self.folder / "index.html"), []
        for image in images:
            self.page.set_input_files("#photo", image)
            self.page.wait_for_function(
                "document.querySelector('#status').textContent != 'Running the model.'"
            )
            assert self.page.text_content("#status") == "Done."
            entries.append(json.loads(self.page.text_content("#results")))
            assert entries[-1]["image"] == image.name
            entries[-1]["image"] = str(image)
        return entries

    def self_test(self, status=0):
        page = self.open(self.folder / "self-test.html")
        page.wait_for_function("verdict.textContent != 'running'")
        report = page.text_content("#report")
        assert page.text_content("#verdict") == {0: "passed", 1: "FAILED", 3: "not run"}[status], (
            report
        )
        return report


@pytest.fixture
def client(tmp_path, request):
    """Writes a client, lints it and builds it. ``edit`` gets its folder before that."""
    numbers = count()

    def make(bundle, language, *flags, edit=lambda folder: None):
        folder = tmp_path / f"client{next(numbers)}"
        cli("client", os.fspath(bundle), "--language", language, "-o", folder, *flags)
        edit(folder)
        return {"python": Python, "cpp": Cpp, "javascript": JavaScript}[language](folder, request)

    return make
