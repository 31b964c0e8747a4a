"""The help, the shell's completion and the summary: short at first, and whole one step further."""

import os
import re
import shutil
import subprocess

import pytest

from support.commands import commands
from support.running import PROGRAM, cli


def flags_in(text):
    return set(re.findall(r"-[\w-]+", text.replace("--[no-]", "--")))


def test_the_help_is_short_and_starts_with_examples():
    lines = cli("--help").stdout.splitlines()
    assert len(lines) <= 60
    assert lines.index("Examples") < 5
    assert set(commands()) - {""} <= {line.split()[0] for line in lines if line}


@pytest.mark.parametrize("command", ["", "run", "tune", "dataset", "bench", "triton"])
def test_every_flag_is_in_the_help_or_under_a_topic_that_it_names(command):
    words = command.split()
    text = cli(*words, "--help").stdout
    for topic in re.findall(
        r"([\w-]+),", "".join(re.findall(r"--help TOPIC(.*?)\ball\b", text, re.S))
    ):
        text += cli(*words, "--help", topic).stdout
    assert {each.flags[0] for each in commands()[command][1] if each.flags} <= flags_in(text)


def test_help_is_a_word_too():
    assert cli("help", "run").stdout == cli("run", "-h").stdout
    assert "--max-drop" in cli("help", "quantize").stdout
    assert "tensorrt" in cli("help", "nothing", status=2).stderr


BASH = (
    'eval "$1"; shift; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _graphport; echo ${COMPREPLY[@]}'
)


def completed(shell, line, folder):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    script = cli("completion", shell).stdout
    command = {
        "bash": ["bash", "-c", BASH, "bash", script, *line.split(" ")],
        "fish": ["fish", "--no-config", "-c", f"{script}\ncomplete -C '{line}'"],
    }[shell]
    env = os.environ | {"PATH": f"{PROGRAM.parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=folder, env=env)
    return set(done.stdout.split())


@pytest.mark.parametrize("shell", ["bash", "fish"])
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("graphport ve", {"verify", "very.pth"}),
        ("graphport model.pth --no-simp", {"--no-simplify"}),
        ("graphport model.pth --backend o", {"onnxruntime", "openvino"}),
        ("graphport model.pth --nms ", {"standard", "plain"}),
        ("graphport run out --dr", {"--draw"}),
        ("graphport scrfd2onnx --ran", {"--rank2"}),
    ],
)
def test_a_shell_completes(shell, line, words, tmp_path):
    (tmp_path / "very.pth").touch()
    assert completed(shell, line, tmp_path) == words


def test_the_summary_leads_with_the_verdict_and_verbose_has_every_check(checkpoint, out):
    short = cli(checkpoint, "-o", out, "--size", 96).stdout.splitlines()
    assert short[0].startswith("Verified against the source")
    assert len(short) <= 12
    assert " MB" in short[1]
    whole = cli(checkpoint, "-o", out, "--size", 96, "--verbose").stdout
    count = int(re.search(r"(\d+) passed", "".join(short))[1])
    assert len(re.findall(r"^ +passed ", whole, re.M)) == count > 5


def test_a_failure_lists_every_check(lab, checkpoint, out):
    told = cli(checkpoint, "-o", out, "--size", 96, "--fault", "wrong_decode", status=1).stderr
    assert re.search(r"^ +passed +preprocess ", told, re.M)
    assert re.search(r"^ +failed +results ", told, re.M)
