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
from support import vamc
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
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
    monkeypatch.setenv("VAMC_MOOD", "hang")
    vamc.put_on_path(pid_file.parent, monkeypatch)
    started = []

    def start(mood="hang"):
        command = [PROGRAM, plain, "-o", out, "--backend", "card", "--card-mood", mood]
        if mood == "vamc":  # the process that hangs is one that the compiler has started
            command[-3:] = ["vacc", "--size", "64", "--batch", "1"]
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
    done = cli(
        plain, "-o", out, "--backend", "card", "--card-mood", mood, "--json", status=1, fresh=True
    )
    assert "error: compile (card): " in done.stderr
    assert cause in done.stderr
    assert json.loads(done.stdout)["error"]["stage"] == "compile (card)"
    assert contents(out) == earlier
    assert sorted(os.listdir(out.parent)) == ["out", "plain.onnx"]


def test_debug_shows_the_traceback(plain, out):
    done = cli(plain, "-o", out, "--backend", "card", "--card-mood", "raise", "--debug", status=1)
    assert "in compile_for_card" in done.stderr


def test_what_libraries_print_stays_out_of_the_json(plain, out):
    done = cli(plain, "-o", out, "--backend", "card", "--json", fresh=True)
    assert json.loads(done.stdout)["verified"]
    assert "noise from Python" in done.stderr
    assert "noise from native code" in done.stderr


@on_linux
@pytest.mark.parametrize(
    ("name", "mood"),
    [
        ("SIGINT", "vamc"),
        ("SIGKILL", "vamc"),
        ("SIGTERM", "hang-natively"),
        ("SIGKILL", "hang-natively"),
    ],
)
def test_all_processes_end_with_the_command(name, mood, earlier, start_hanging, plain, out):
    command, worker = start_hanging(mood)
    assert worker != command.pid
    command.send_signal(getattr(signal, name))
    wait_for(lambda: is_gone(worker))
    assert command.wait() != 0
    assert "Traceback" not in command.stderr.read()
    assert contents(out) == earlier
    if name == "SIGKILL":  # nobody is left to clear up, so the next run does
        cli(plain, "-o", out)
    assert sorted(os.listdir(out.parent)) == ["out", "plain.onnx"]
    assert not list(Path(os.environ["TMPDIR"]).glob("*graphport*"))


@on_linux
def test_a_second_run_leaves_a_running_one_alone(start_hanging, plain, out):
    start_hanging()
    (scratch,) = out.parent.glob(".out*")
    assert graphport.convert(plain, out).verified
    assert list(scratch.rglob("model.onnx"))


def test_files_in_the_current_folder_are_not_imported(plain, out):
    for name in ("onnx", "pluggy", "json"):
        (plain.parent / f"{name}.py").write_text("raise SystemExit('imported')")
    assert "Verified" in cli(plain.name, cwd=plain.parent, fresh=True).stdout
    assert (plain.parent / "plain-bundle/model.onnx").exists()


def test_a_reader_that_leaves_is_no_crash():
    with subprocess.Popen(
        [PROGRAM, "plugins"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as command:
        command.stdout.close()
        assert command.stderr.read() == b""


def test_help_ends_quietly_when_its_reader_has_left():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([PROGRAM, "--help"], stdout=writing, stderr=subprocess.PIPE, timeout=120)
    os.close(writing)
    assert done.stderr == b""
