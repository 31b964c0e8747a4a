"""Running a command in a fork of a process that has the large libraries loaded.

Their imports take longer than most tested commands. The supervisor is left out, so tests of
crashes, signals and imports start the real program.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from graphport._cli import worker

_LOADED = [
    "graphport._cli.app",
    "graphport._pipeline.run",
    "graphport_vision._detection.task",
    "onnxruntime",
    "onnxsim",
    "torch.onnx",
    "torchvision",
]
_forks = None
if "forkserver" in multiprocessing.get_all_start_methods():
    _forks = multiprocessing.get_context("forkserver")
    _forks.set_forkserver_preload(_LOADED)


def is_possible():
    """Not if a test has put a module of its own in the place of an installed one."""
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    names = {path.stem for folder in folders for path in Path(folder).glob("*.py")}
    libraries = {"sitecustomize", "torch", "timm", "onnx", "onnxruntime", "cv2", "mmcv", "openvino"}
    return _forks is not None and not names & libraries


def start(function, *arguments, cwd=None):
    """A process in which the function is called, with this one's environment."""
    task = (function, arguments, cwd or Path.cwd(), dict(os.environ))
    child = (_forks or multiprocessing).Process(target=_call, args=task)
    child.start()
    return child


def finish(child):
    try:
        child.join(600)
    finally:
        child.kill()
    return child.exitcode


def run(program, arguments, cwd=None):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        status = finish(start(_command, program, arguments, folder, cwd=cwd))
        texts = [(folder / stream).read_text(encoding="utf-8") for stream in ("1", "2")]
        assert (folder / "done").exists(), f"it crashed or hung: {texts}"
        return subprocess.CompletedProcess(arguments, status, *texts)


def _call(function, arguments, cwd, environment):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    tempfile.tempdir = None
    function(*arguments)


def _command(program, arguments, folder):
    for stream in (1, 2):
        os.dup2(os.open(folder / str(stream), os.O_WRONLY | os.O_CREAT), stream)
    status = worker.run(program, arguments, lambda key, value: None)
    sys.stderr.flush()
    (folder / "done").touch()
    os._exit(status)
