"""Inheritance, templates, and the forms in which files are saved."""

import sys

import pytest

from graphport.plugin import RequestError, UnavailableError
from graphport_mmconfig import read_config

BASE = "size = 8\nmodel = dict(type='A', neck=dict(depth=1, act='relu'))\nsteps = [dict(n=1)]\n"
NECK = {"depth": 1, "act": "relu"}


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    write("base.py", BASE)
    return write


@pytest.mark.parametrize("executed", [False, True])
@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("size = 9\nsteps = []", {"size": 9, "steps": []}),
        ("model = dict(neck=dict(depth=2))", {"neck": {"depth": 2, "act": "relu"}}),
        ("model = dict(neck=dict(_delete_=True, x=1))", {"neck": {"x": 1}}),
        ("model = dict(neck=None)", {"neck": None}),
        ("x = _base_.steps[0].n + _base_['size']", {"x": 9}),
        ("_base_.model.neck.depth += 1", {"neck": {"depth": 2, "act": "relu"}}),
        ("del _base_.model.neck.act", {"neck": {"depth": 1}}),
        ("_base_.model.update(neck=dict(x=1))", {"neck": {**NECK, "x": 1}}),
        ("_base_.model.merge(dict(neck=dict(_delete_=True, x=1)))", {"neck": {"x": 1}}),
        ("_base_.model.neck = dict(x=1)\n_base_.model.neck.x = 2", {"neck": {"x": 2}}),
        ("_base_.steps.append(2)", {"steps": [{"n": 1}, 2]}),
        ("x = _base_.model.neck | dict(y=1)", {"x": {**NECK, "y": 1}}),
        ("x = [{{_base_.model.neck}}, {{ _base_.size }} * 2]", {"x": [NECK, 16]}),
        ("x = {{_base_.model.neck}}\nx.update(depth=3)", {"x": {**NECK, "depth": 3}}),
        ("x = {{_base_.size}}\n_base_.size = 9", {"x": 9, "size": 9}),
        ("x = ['{{_base_.size}}', 'r{{_base_.size}}']", {"x": [8, "r8"]}),
    ],
)
def test_inheritance_is_the_same_as_data_and_as_code(write, text, changes, executed):
    path = write("a/child.py", f"_base_ = '../base.py'\n{text}\n" + "def f(): pass" * executed)
    expected = {"size": 8, "neck": NECK, "steps": [{"n": 1}], **changes}
    expected["model"] = {"type": "A", "neck": expected.pop("neck")}
    config = read_config(path, trust=executed)
    assert config == expected
    assert type(config["model"]) is dict


def test_results_share_no_containers(write):
    config = read_config(write("a.py", "a = dict(n=[1])\nb = [a, a]"))
    config["b"][0]["n"].append(2)
    assert config["a"] == config["b"][1] == {"n": [1]}


def test_json_and_python_inherit_from_each_other(write):
    write("mid.json", '{"_base_": "base.py", "a": {{_base_.size}}, "b": "{{_base_.size}}"}')
    write("other.py", "c = 1")
    config = read_config(write("top.py", "_base_ = ['mid.json', 'other.py']"))
    assert [config[key] for key in ("size", "a", "b", "c")] == [8, 8, 8, 1]


def test_read_base_imports_values(write):
    write("a/b/extra.py", "rate = 2\nunused = 3")
    text = """from mmengine.config import read_base
with read_base():
    from ..base import *
    from .b.extra import rate as factor
model.neck.depth = size * factor
"""
    config = read_config(write("a/child.py", text))
    assert config["model"]["neck"] == {"depth": 16, "act": "relu"}
    assert set(config) == {"size", "model", "steps", "factor"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n_base_ = ['base.py', 'base.py']", "line 2: .* both define model, size, steps"),
        ("_base_ = 'child.py'", "line 1: .*circle"),
        ("_base_ = 'absent.py'", "line 1: the base absent.py is not at"),
        ("_base_ = 'a\\0.py'", "line 1: the base"),
        ("_base_ = 3", "line 1: .*not a path"),
        ("_base_ = 'base.py'\n_base_ = []", "line 2: .*twice"),
        ("_base_ = 'base.py'\nsteps = dict(a=1)", "(?s)line 2: steps is a dict.*_delete_"),
        ("with read_base():\n from .base import x", "line 2: .base does not define x"),
        ("with read_base():\n x = 1", "line 2: read_base"),
    ],
)
def test_faults_of_inheritance(write, text, message):
    with pytest.raises(RequestError, match=message) as caught:
        read_config(write("child.py", text))
    assert "child.py" in caught.value.cause


def test_a_fault_in_a_base_names_the_base(write):
    write("broken.py", "\n\na = b")
    with pytest.raises(RequestError, match=r"broken\.py, line 3"):
        read_config(write("child.py", "_base_ = 'broken.py'"))


def test_a_missing_base_can_be_supplied_and_is_not_changed(write):
    known = {"../gone.py": {"neck": {"a": 1}}, "absent_package::x.py": {}}
    text = f"_base_ = {['base.py', *known]}\n_base_.neck.a = 2"
    config = read_config(write("child.py", text), missing_base=known.get)
    assert (config["neck"], config["size"]) == ({"a": 2}, 8)
    assert known["../gone.py"] == {"neck": {"a": 1}}
    with pytest.raises(RequestError, match=r"other\.py"):
        read_config(write("child.py", "_base_ = 'other.py'"), missing_base=known.get)


def test_a_base_in_a_package_is_found_without_importing_it(write, tmp_path, monkeypatch):
    write("site/mmtoy/__init__.py", "raise SystemExit")
    write("site/mmtoy/.mim/configs/a/b.py", "model = dict(type='A', neck=dict(type='B'))")
    monkeypatch.syspath_prepend(tmp_path / "site")
    config = read_config(write("child.py", "_base_ = 'mmtoy::a/b.py'"))
    assert config == {"model": {"type": "A", "neck": {"type": "B"}, "_scope_": "mmtoy"}}
    assert "mmtoy" not in sys.modules


def test_a_base_in_an_absent_package(write):
    with pytest.raises(UnavailableError, match="mmabsent is not installed"):
        read_config(write("child.py", "_base_ = 'mmabsent::a/b.py'"))


def test_file_templates_hold_any_folder_name(write):
    text = "a = ['{{ fileDirname }}', '{{fileBasename}}', f'{{fileBasenameNoExtension}}{1}']"
    path = write("it's {é}/net.py", text + "\nb = '{{fileExtname}}'")
    assert read_config(path) == {"a": [path.parent.as_posix(), "net.py", "net1"], "b": ".py"}


def test_only_a_trusted_config_reads_the_environment(write, monkeypatch, caplog):
    monkeypatch.setenv("DATA", "C:\\new")
    monkeypatch.setenv("CLASSES", "3")
    path = write("a.py", "root = '{{$DATA:data/}}'\nn = {{'$CLASSES:80'}}")
    assert read_config(path) == {"root": "data/", "n": 80}
    assert "$DATA" in caplog.text
    assert read_config(path, trust=True) == {"root": "C:\\new", "n": 3}
    with pytest.raises(RequestError, match=r"line 2: \$DATA has no default"):
        read_config(write("a.py", "\nroot = '{{$DATA:}}'"))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.py", "a = 'é'\r\n".encode("utf-8-sig")),
        ("a.PY", "a = 'é'\r\n".encode("utf-16")),
        ("a.py.txt", "# coding: cp1252\na = 'é'".encode("cp1252")),
        ("a.JSON", '{"a": "é"}'.encode("utf-16")),
    ],
)
def test_files_as_editors_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_config(tmp_path / name) == {"a": "é"}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.py", b"\n", "empty"),
        ("a.yaml", b"a: 1", "only Python"),
        ("a.py", b"a = '\xe9'", "line 1: this is not UTF-8"),
        ("a.json", b'{\n"a": }', "line 2: this is not valid JSON"),
        ("a.json", b"[1]", "not a JSON object"),
        pytest.param("a.json", b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_files_that_are_not_configs(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(RequestError, match=message):
        read_config(tmp_path / name)


def test_a_folder_is_not_a_config(tmp_path):
    with pytest.raises(RequestError, match="no file"):
        read_config(tmp_path)
