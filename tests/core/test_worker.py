"""Crashes and kills: a named stage, no process left, and the earlier bundle whole."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import graphport
from support.running import PROGRAM, cli, contents

pytestmark = pytest.mark.usefixtures("lab")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def wait_for(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it did not happen within a minute")


def is_gone(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


@pytest.fixture
def earlier(plain, out):
    graphport.convert(plain, out)
    return contents(out)


@pytest.fixture
def start_hanging(plain, out, tmp_path_factory, monkeypatch):
    pid_file = tmp_path_factory.mktemp("pid") / "pid"
    monkeypatch.setenv("LAB_PID_FILE", str(pid_file))
    started = []

    def start(mood="hang"):
        command = [PROGRAM, plain, "-o", out, "--backend", "card", "--card-mood", mood]
        # A test run in the background would hand on an ignored SIGINT.
        restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        started.append(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore)
        )
        wait_for(lambda: pid_file.exists() and pid_file.read_text().endswith("\n"))
        return started[-1], int(pid_file.read_text())

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("mood", "cause"),
    [
        ("segfault", "ended abruptly"),
        ("quit", "ended abruptly (exit status 0)"),
        ("raise", "the card is on fire"),
    ],
)
def test_a_failing_step_is_named_and_leaves_nothing(mood, cause, earlier, plain, out):
    done = cli(plain, "-o", out, "--backend", "card", "--card-mood", mood, "--json", status=1)
    assert "error: compile (card): " in done.stderr
    assert cause in done.stderr
    assert json.loads(done.stdout)["error"]["stage"] == "compile (card)"
    assert contents(out) == earlier
    assert sorted(os.listdir(out.parent)) == ["out", "plain.onnx"]


def test_debug_shows_the_traceback(plain, out):
    done = cli(plain, "-o", out, "--backend", "card", "--card-mood", "raise", "--debug", status=1)
    assert "in compile_for_card" in done.stderr


def test_what_libraries_print_stays_out_of_the_json(plain, out):
    done = cli(plain, "-o", out, "--backend", "card", "--json")
    assert json.loads(done.stdout)["verified"]
    assert "noise from Python" in done.stderr
    assert "noise from native code" in done.stderr


@on_linux
@pytest.mark.parametrize("mood", ["hang", "hang-natively"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_the_worker_ends_with_the_command(name, mood, earlier, start_hanging, plain, out):
    command, worker = start_hanging(mood)
    assert worker != command.pid
    command.send_signal(getattr(signal, name))
    wait_for(lambda: is_gone(worker))
    assert command.wait() != 0
    assert "Traceback" not in command.stderr.read()
    assert contents(out) == earlier
    if name == "SIGKILL":  # nobody is left to clear up, so the next run does
        graphport.convert(plain, out)
    assert sorted(os.listdir(out.parent)) == ["out", "plain.onnx"]


@on_linux
def test_a_second_run_leaves_a_running_one_alone(start_hanging, plain, out):
    start_hanging()
    (scratch,) = out.parent.glob(".out*")
    assert graphport.convert(plain, out).verified
    assert (scratch / "finished/model.onnx").exists()


def test_files_in_the_current_folder_are_not_imported(plain, out):
    for name in ("onnx", "pluggy", "json"):
        (plain.parent / f"{name}.py").write_text("raise SystemExit('imported')")
    assert "Verified" in cli(plain.name, cwd=plain.parent).stdout
    assert (plain.parent / "plain-bundle/model.onnx").exists()


def test_a_reader_that_leaves_is_no_crash():
    with subprocess.Popen(
        [PROGRAM, "plugins"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as command:
        command.stdout.close()
        assert command.stderr.read() == b""
