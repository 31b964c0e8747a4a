"""Untrusted configs run nothing and cannot exhaust the machine; trusted ones are executed."""

import pytest

from graphport.plugin import RequestError, UnavailableError
from graphport_mmconfig import read_config
from graphport_mmconfig._reader import parse_config

WRITERS = [
    "open('ran', 'w').close()",
    "import os\nos.mkdir('ran')",
    "from pathlib import Path\nPath('ran').touch()",
    "__import__('os').mkdir('ran')",
    "exec(\"open('ran', 'w').close()\")",
    "import os.path as p\np.os.mkdir('ran')",
    "def f():\n open('ran', 'w').close()\nf()",
    "a = (lambda: open('ran', 'w').close())()",
    "a = f\"{open('ran', 'w').close()}\"",
    "import os\na = max(['ran'], key=os.mkdir)",
    "_base_ = open('ran', 'w').close() or []",
]


@pytest.mark.parametrize("text", WRITERS)
def test_code_runs_only_with_trust(text, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base.py").write_text(text)
    (tmp_path / "child.py").write_text("_base_ = 'base.py'\nb = 1")
    with pytest.raises(RequestError, match=r"(?s)base\.py, line \d.*--trust-config"):
        read_config(tmp_path / "child.py")
    with pytest.raises(RequestError, match="--trust-config"):
        parse_config(text, name="model.pth")
    assert not (tmp_path / "ran").exists()
    assert read_config(tmp_path / "child.py", trust=True)["b"] == 1
    assert (tmp_path / "ran").exists()
    assert "is executed" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "a = ().__class__",
        "a = _base_.__class__",
        "_base_.__class__ = 1",
        "a = _base_.__getattr__('x')",
        "a = dict.fromkeys('a')",
        "a = [dict]",
        "a = ''.join",
        "a = getattr('', 'join')",
        "a = '{0.__class__}'.format(1)",
        "a = '{0:{1.real}}'.format(1, 2)",
        "a = '{a.real}'.format_map(dict(a=1))",
        "a = (x for x in []).gi_frame",
        "import os\na = os.environ",
        "import os\na = os.path.expandvars('$HOME')",
        "from copy import dispatch_table\na = dispatch_table",
        "a = '%*d' % (10**10, 1)",
        "a = '%((a))9999999999d' % {'(a)': 1}",
        "while True: pass",
    ],
)
def test_nothing_but_plain_values_can_be_reached(text):
    with pytest.raises(RequestError, match=r"text, line \d"):
        parse_config(text, name="text")


def test_trust_executes_only_what_is_refused_as_data(caplog):
    config = parse_config("import tensorrt as t\na = t.Logger.INFO", name="text", trust=True)
    assert config == {"a": "INFO"}
    assert not caplog.records


def test_executed_text_gives_its_settings_alone():
    text = "import json\ndef twice(n): return 2 * n\na = range(twice(1))"
    assert parse_config(text, name="text", trust=True) == {"a": [0, 1]}


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("def f():\n return 1 / 0\nf()", RequestError),
        ("import sys\nsys.exit(0)", RequestError),
        ("a = 1\nreturn", RequestError),
        ("a = 1\nimport absent_library", UnavailableError),
    ],
)
def test_a_failure_of_executed_text_has_its_line(text, error):
    with pytest.raises(error, match="text, line 2"):
        parse_config(text, name="text", trust=True)


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize(
    "text",
    ["_base_ = 'base.py'", "_base_ = 'json::base.py'", "with read_base():\n from .base import *"],
)
def test_a_checkpoints_text_reads_no_file(text, trust, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base.py").write_text("secret = 1")
    with pytest.raises(RequestError, match="cannot inherit from files"):
        parse_config(text, name="model.pth", trust=trust)


SHARED = "a = (0,)\nfor i in range(60): a = (a, a)\n"
GREEDY = {
    "power": ("a = 9**9**9", "bits"),
    "pow": ("a = pow(9, 10**9)", "bits"),
    "shift": ("a = 1 << 10**12", "bits"),
    "squares": ("a = 3\nfor i in range(99): a *= a", "bits"),
    "round": ("a = round(1, -10**9)", "precision"),
    "text": ("a = 'a' * 10**10", "longer"),
    "list": ("a = 10**10 * [0]", "longer"),
    "range": ("a = range(10**30)", "longer"),
    "doubling": ("a = 'a'\nfor i in range(99): a += a", "longer"),
    "slices": ("a = [0]\nfor i in range(99): a[:0] = a", "longer"),
    "extend": ("a = [0]\nfor i in range(99): a.extend(a)", "more than"),
    "replace": ("a = 'a' * 10**5\nb = a.replace('a', a)", "steps"),
    "join": ("a = 'a' * 10**5\nb = a.join(a)", "steps"),
    "sum": ("a = sum([[0]] * 10**5, [])", "steps"),
    "f-string": ("a = f'{1:9999999999}'", "width"),
    "format": ("a = '{:.{}f}'.format(1, 10**9)", "width"),
    "percent": ("a = '%9999999999d' % 1", "width"),
    "zfill": ("a = ''.zfill(10**10)", "width"),
    "fields": ("a = '%(a)s' * 10**5 % dict(a='a' * 10**6)", "steps"),
    "loops": ("for i in range(10**5):\n for j in range(10**5): break", "steps"),
    "shared": (SHARED, "more than"),
    "shared key": (SHARED + "b = {a: 1}", "more than"),
    "shared text": (SHARED + "b = f'{a}'", "more than"),
    "collisions": ("a = {i * (2**61 - 1): 0 for i in range(10**5)}", "steps"),
    "tokens": ("a = [" + "1," * 900_000 + "]", "steps"),
    "cycle": ("a = []\na.append(a)", "holds itself"),
    "deep": ("a = ()\nfor i in range(999): a = (a,)\nb = {a}", "nested"),
    "chain": ("a = " + "1+" * 150_000 + "1", "nested"),
    "signs": ("a = " + "-" * 100_000 + "1", "nested"),
    "size": ("#" * 2_000_001, "larger"),
}


@pytest.mark.parametrize(("text", "cause"), GREEDY.values(), ids=GREEDY)
def test_limits(text, cause):
    with pytest.raises(RequestError, match=cause):
        parse_config(text, name="text")


def test_bases_that_multiply_are_cut_short(tmp_path):
    for level in range(40):
        (tmp_path / f"{level}.py").write_text(f"_base_ = ['{level + 1}.py'] * 2")
    (tmp_path / "40.py").write_text("")
    with pytest.raises(RequestError, match="more than 100 bases"):
        read_config(tmp_path / "0.py")


def test_a_large_real_vocabulary_is_within_the_limits():
    names = [f"name of the class {number}" for number in range(22_000)]
    text = f"names = {names}\nids = {{n: i for i, n in enumerate(names)}}\nsets = [names] * 6"
    assert parse_config(text, name="text")["ids"][names[-1]] == 21_999


@pytest.mark.parametrize("step", ["a + a", "[a, a]", "[x for x in a for _ in (0, 1)]", "[*a, *a]"])
def test_a_list_that_doubles_is_refused_for_its_size_long_before_the_steps_run_out(step):
    with pytest.raises(RequestError, match=r"a value (is longer than|holds more than) [15]00,000"):
        parse_config(f"a = [0]\nfor n in range(40):\n    a = {step}", name="config")
