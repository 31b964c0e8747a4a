"""Whatever happens to a run, the output is the earlier bundle or the new one, whole."""

import os
import sys
from itertools import count

import pytest

import graphport
from graphport.plugin import FileLayout
from support import PHOTOS, warm
from support.running import cli, contents

if sys.platform == "win32":
    pytest.skip("needs POSIX signals and limits", allow_module_level=True)
import resource

from support import mishaps

RENAMES, OTHERS = ("os.rename",), ("tempfile.mkdtemp", "shutil.rmtree")


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
    return os.environ["TMPDIR"]


@pytest.mark.parametrize(
    ("way", "how", "events"),
    [
        ("by two renames", "kill", OTHERS),
        ("by two renames", "kill", RENAMES),
        pytest.param("by two renames", "full", RENAMES, marks=pytest.mark.long),
        ("the current folder", "kill", RENAMES),
        pytest.param("the current folder", "ctrl-c", RENAMES, marks=pytest.mark.long),
        ("a single file", "kill", RENAMES),
        ("a single file", "ctrl-c", RENAMES),
    ],
)
def test_a_mishap_at_each_step_of_replacing(way, how, events, plain, tmp_path):
    home = tmp_path / "home"
    path = home / ("model.onnx" if way == "a single file" else "out")
    output = FileLayout(path) if way == "a single file" else path
    graphport.convert(plain, output)
    (home / "mine.txt").write_text("mine")
    earlier = contents(home)
    for step in count(1):
        task = (step, events, how, plain, output)
        cwd = path if way == "the current folder" else None
        status = warm.finish(warm.start(mishaps.at_step, *task, cwd=cwd))
        if status == 0:
            break
        assert status == (mishaps.KILLED if how == "kill" else mishaps.STOPPED)
        bundle = graphport.Bundle(path)  # any command starts with this
        assert bundle.check_files().status == "passed"
        if bundle.manifest.opset == 13:
            kept = {k: v for k, v in contents(home).items() if ".graphport-" not in str(k)}
            assert kept == earlier
    assert step > 2
    assert graphport.Bundle(path).manifest.opset == 14
    assert contents(home).keys() == earlier.keys()
    assert not list(home.rglob(".*"))


def test_the_next_run_clears_what_a_killed_one_left(plain, out, temporary):
    for step in (1, 2, 3):  # the last is in the midst of the work
        task = (step, ("open",), "kill", plain, out)
        assert warm.finish(warm.start(mishaps.at_step, *task)) == mishaps.KILLED
        assert len(list(out.parent.glob(".out*"))) == 1
    cli(plain, "-o", out)
    assert sorted(os.listdir(out.parent)) == ["out", "plain.onnx"]
    assert not [name for name in os.listdir(temporary) if "graphport" in name]


@pytest.mark.parametrize("size", [0, 500, 20_000])
def test_a_disk_that_fills(size, plain, out):
    graphport.convert(plain, out)
    earlier = contents(out)
    assert warm.finish(warm.start(mishaps.with_files_up_to, size, plain, out)) == mishaps.STOPPED
    assert contents(out) == earlier
    assert sorted(os.listdir(out.parent)) == ["out", "plain.onnx"]


@pytest.mark.parametrize("inside", [False, pytest.param(True, marks=pytest.mark.long)])
def test_runs_into_one_folder_take_turns(inside, plain, out):
    if inside:
        out.mkdir()
    cwd = out if inside else None
    runs = [warm.start(mishaps.convert_often, plain, out, opset, cwd=cwd) for opset in (13, 14, 15)]
    assert list(map(warm.finish, runs)) == [0, 0, 0]
    assert graphport.Bundle(out).check_files().status == "passed"
    assert not list(out.parent.rglob(".*"))


def test_a_planted_workspace_moves_nothing(plain, out):
    planted = out.with_name(".out.graphport-planted")
    planted.mkdir()
    (planted / "moves.json").write_text(f'[1, [["{planted.name}/taken", "plain.onnx"]]]')
    with pytest.raises(graphport.RequestError, match="no bundle"):
        graphport.load(out)
    assert plain.exists()


@pytest.mark.parametrize("room", [1000, 100_000])
def test_a_calibration_set_that_finds_no_room_names_the_cause(room, detector, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    flags = ("--images", PHOTOS[0].parent, "--format", "tensorrt-h5", "-o", tmp_path / "set.h5")
    done = cli("dataset", detector.path, *flags, status=1, preexec_fn=limit)
    assert "File too large" in done.stderr
    assert not list(tmp_path.iterdir())
