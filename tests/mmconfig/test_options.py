"""--config, --trust-config and --cfg-options."""

import pytest

from graphport.plugin import Request, RequestError
from graphport_mmconfig import ConfigOptions, select_config

EMBEDDED = "a = 1\nsteps = [dict(size=(8, 8))]\naxes = {0: 'batch'}"


def select(embedded=EMBEDDED, **given):
    return select_config(Request(given).read(ConfigOptions), embedded, name="model.pth")


def test_a_file_wins_over_the_embedded_text(tmp_path):
    (tmp_path / "a.py").write_text("b = 2")
    assert select("not python", config=tmp_path / "a.py") == {"b": 2}


def test_without_a_config():
    assert select(None) is None
    with pytest.raises(RequestError, match="no config"):
        select(None, cfg_options="a=1")


def test_trust_reaches_the_embedded_text():
    assert select("a = (lambda: 1)()", trust_config=True) == {"a": 1}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2", 2),
        ("-1e-3", -0.001),
        ("TRUE", True),
        ("false", False),
        ("None", None),
        ("", ""),
        ("x=y z", "x=y z"),
        ("'x'", "x"),
        ("x, 2", ["x", 2]),
        ("'x','y'", ["x", "y"]),
        ('"[(1,2), [], (x,)]"', [(1, 2), [], ("x",)]),
        ("(1,2),(3,4)", [(1, 2), (3, 4)]),
        ("1+len('ab')", "1+len('ab')"),
    ],
)
def test_values(text, value):
    assert repr(select(cfg_options=f"a={text}")["a"]) == repr(value)


def test_keys_reach_into_lists_tuples_and_numbered_dicts(caplog):
    config = select(cfg_options=["steps.0.size.-1=4", "axes.0=n", "a=2", "a=3"])
    assert config == {"a": 3, "steps": [{"size": (8, 4)}], "axes": {0: "n"}}
    assert not caplog.records


def test_a_new_key_is_added_with_a_note(caplog):
    assert select(cfg_options="steps.0.b.c=1")["steps"] == [{"size": (8, 8), "b": {"c": 1}}]
    assert "steps.0.b.c" in caplog.text


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("a", "not KEY=VALUE"),
        ("a..b=1", "not KEY=VALUE"),
        ("steps[0].size=1", "not KEY=VALUE"),
        ("a.b=1", "a is 1"),
        ("steps.1.size=1", "length 1"),
        ("steps.size=1", "length 1"),
        ("a=[1,2", "brackets"),
        ("a=(1]", "brackets"),
        pytest.param("a=" + "[" * 999 + "]" * 999, "nested", id="deep"),
    ],
)
def test_wrong_overrides(override, cause):
    with pytest.raises(RequestError, match=f"--cfg-options .*{cause}"):
        select(cfg_options=override)
