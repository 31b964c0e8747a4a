"""In a home folder of its own, with a sender that only writes down what it is given."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(os.name == "nt", reason="its files are not under HOME there")

WATCHED = """
import os, pathlib, sys, urllib.request

def record(*given, **others):
    pathlib.Path.home().joinpath("sent").touch()
    raise OSError("nothing leaves this test")

urllib.request.urlopen = record
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and record())
"""
SWITCHES = ("CI", "TF_BUILD", "JENKINS_URL", "OPENVINO_TELEMETRY_OPTOUT")


def left_behind(code, home, *arguments):
    home.mkdir()
    environment = {key: value for key, value in os.environ.items() if key not in SWITCHES}
    command = [sys.executable, "-c", WATCHED + code, *arguments]
    subprocess.run(command, env=environment | {"HOME": str(home)}, check=True, timeout=300)
    return {path.relative_to(home).parts[0] for path in home.iterdir()} & {"intel", "sent"}


def test_nothing_is_sent_or_written(plain, out, tmp_path):
    pytest.importorskip("openvino_telemetry")
    code = """
import graphport
graphport.load(graphport.convert(*sys.argv[1:], backend="openvino"), openvino_shapes=0)
import openvino
assert openvino.convert_model
import openvino_telemetry
"""
    assert left_behind(code, tmp_path / "ours", plain, out) == set()
    assert left_behind("import openvino", tmp_path / "plain import") == {"intel", "sent"}
