import hashlib
import io
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
import yaml

from graphport import GraphportError, RequestError, UnavailableError
from graphport._support.messages import Observer
from graphport_openmmlab import _index
from graphport_openmmlab._index import fetch_model, is_model_name


@pytest.fixture(scope="module")
def weights():
    file = io.BytesIO()
    torch.save({"state_dict": {"w": torch.arange(600_000.0)}}, file)
    return file.getvalue()


@pytest.fixture
def server(weights):
    state = SimpleNamespace(body=weights, length=len(weights), status=200, requests=0, silent=False)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            self.send_response(state.status)
            if state.length is not None:
                self.send_header("Content-Length", str(state.length))
            self.end_headers()
            if state.silent:
                self.connection.settimeout(None)
                self.rfile.read()  # until the client gives up
            else:
                self.wfile.write(state.body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        state.url = f"http://127.0.0.1:{http.server_port}"
        yield state
        http.shutdown()


@pytest.fixture
def cache(tmp_path, site, server, weights, monkeypatch):
    """The cache folder. A fake codebase, mmfake, has an index that points to the server."""
    root = site / "mmfake" / ".mim"
    root.mkdir(parents=True)
    (root.parent / "__init__.py").write_text("raise SystemExit('imported')")
    hashed = f"{server.url}/tiny-{hashlib.sha256(weights).hexdigest()[:8]}.pth"
    models = [
        {"Name": "tiny_coco", "Config": "twin.py", "Weights": f"{server.url}/twin.pth"},
        {"Name": "tiny_coco", "Alias": "Tiny-T", "Config": "tiny_coco.py", "Weights": hashed},
        {"Name": "plain", "Config": "tiny_coco.py", "Weights": f"{server.url}/plain.pth"},
        {"Name": "untrained", "Config": "tiny_coco.py"},
        {"Name": "local", "Config": "tiny_coco.py", "Weights": (tmp_path / "a.pth").as_uri()},
        {"Name": "lost", "Config": "lost.py", "Weights": hashed},
    ]
    (root / "tiny_coco.py").touch()
    (root / "metafile.yml").write_text(yaml.safe_dump({"Models": models}))
    (root / "model-index.yml").write_text("Import: [metafile.yml]")
    monkeypatch.setenv("GRAPHPORT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


def files(folder):
    return [path.name for path in folder.rglob("*") if path.is_file()]


def test_which_texts_are_names():
    assert all(map(is_model_name, ["mmdet:a", "mmyolo:a", "mmpretrain:a", "mmseg:a"]))
    assert not any(map(is_model_name, ["mmdet", "mmdet:", "timm:a", "C:\\mmdet.pth", ""]))


def test_weights_are_downloaded_once(cache, server, weights):
    config, file = fetch_model("mmfake:tiny_coco")
    assert (config.name, file.read_bytes()) == ("tiny_coco.py", weights)
    assert file.is_relative_to(cache)
    assert fetch_model("mmfake:tiny-t") == (config, file)
    assert server.requests == 1
    assert "mmfake" not in sys.modules


@pytest.mark.parametrize("name", ["tiny_coco", "plain"])
def test_a_damaged_entry_is_fetched_again(cache, weights, name):
    _, file = fetch_model(f"mmfake:{name}")
    file.write_bytes(weights[:5000] + b"\xff" + weights[5001:])
    assert fetch_model(f"mmfake:{name}")[1].read_bytes() == weights


def test_a_download_shows_its_progress(cache, monkeypatch):
    shown = []
    monkeypatch.setattr(Observer, "advanced", lambda self, count: shown.append(str(count)))
    fetch_model("mmfake:plain")
    assert shown == [f"{done} of 3 MB downloaded" for done in range(3)]


def test_a_server_need_not_tell_the_length(cache, server, weights):
    server.length = None
    assert fetch_model("mmfake:plain")[1].read_bytes() == weights


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("plain", {"body": b"PK"}, "does not read as a checkpoint"),
        ("plain", {"body": b"<html>", "length": 6}, "does not read as a checkpoint"),
        ("tiny_coco", {"body": b"<html>", "length": 6}, "invalid hash"),
        ("plain", {"status": 404, "body": b"", "length": 0}, "404"),
    ],
)
def test_a_bad_download_is_not_kept(cache, server, name, answer, message):
    vars(server).update(answer)
    with pytest.raises(GraphportError, match=message):
        fetch_model(f"mmfake:{name}")
    assert files(cache) == []


def test_a_silent_server_is_not_waited_for_forever(cache, server, monkeypatch):
    monkeypatch.setattr(_index, "_TIMEOUT_SECONDS", 0.05)
    server.silent = True
    with pytest.raises(GraphportError, match="timed out"):
        fetch_model("mmfake:plain")
    assert files(cache) == []
    assert socket.getdefaulttimeout() is None


def test_concurrent_fetches_agree(cache, weights):
    with ThreadPoolExecutor(4) as pool:
        (file,) = {file for _, file in pool.map(fetch_model, ["mmfake:plain"] * 4)}
    assert file.read_bytes() == weights
    assert files(cache) == ["plain.pth"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tiny_cocoa", "mmfake:tiny_coco"),
        ("untrained", "no single download"),
        ("local", "no single download"),
        ("lost", "config that is not there"),
    ],
)
def test_names_that_lead_nowhere(cache, server, name, message):
    with pytest.raises(RequestError, match=message):
        fetch_model(f"mmfake:{name}")
    assert server.requests == 0


def test_a_missing_codebase_gets_the_install_line():
    with pytest.raises(UnavailableError, match=r"graphport\[mmabsent\]"):
        fetch_model("mmabsent:a")
