"""What is read as data must equal what Python makes of it."""

import pytest
from hypothesis import given, settings, strategies as st

from graphport.plugin import RequestError
from graphport_mmconfig._reader import parse_config


def executed(text):
    names = {}
    exec(text, names)
    return {
        name: value
        for name, value in names.items()
        if isinstance(value, dict | list | tuple | set | str | int | float | None)
        and not name.startswith("__")
    }


@pytest.mark.parametrize(
    "text",
    [
        "'''Docstring.'''\na = b = dict(c=[1, 2.5, None], d=(True, 'x' 'y'), e={1})",
        "a = [-1 + 2 * 3 / 4, 7 // 2 % 3, 2**-1, 1 << 30, 6 & 3 | 8 ^ 1, ~5, (-1)**999]",
        "a = [1, 2, 3]\nb = [*a[::-1], a[-1], *a[1:]]\nc = {'x': 1, **dict(x=2, **{'y': 3})}",
        "a, (b, *c), d = 1, [2, 3, 4], 5\n*e, f = [6]\ng: int = 7",
        "a = [1]\nb = a\na += [2]\nc = (1,)\nd = c\nc += (2,)\ne = dict(n=1)\ne['n'] *= 3",
        "a = [0, 1, 2, 3]\na[1:3] = 'xyz'\ndel a[0]\nb = dict(c=1, d=2)\ne = 1\ndel b['c'], e",
        "i = 9\na = [(i, j) for i in range(3) if i for j in range(i)]",
        "a = {n: i for i, n in enumerate('ab', start=1)}\nb = sum(x for x in a.values())",
        "a = {x % 2 for x in range(5)}\nb = [[x * y for y in (1, 2)] for x in (3, 4)]",
        "a = []\nfor i in range(9):\n if i == 1: continue\n elif i > 3: break\n a.append(i)",
        "for i in []: pass\nelse: a = 1\nassert a",
        "a = [0 or 'x', 1 and [], not 1, 1 < 2 <= 2, 3 if None is None else x, 1 not in {2}]",
        "n = 3\na = f'{n:0{n}d} {\"x\"!r:>5} {n=} {{n}}'",
        "a = ['%05.1f%% %s' % (2, [1]), '%(k)s' % dict(k=1)]",
        "a = '{} {k[0]:>{w}}'.format(1, k='a', w=3)",
        "a = '_'.join('A b'.lower().split()).replace('a', 'cc').zfill(6)",
        "a = [round(2.567, 1), max(1, 2), len('ab'), int('3'), float('inf'), pow(2, 5)]",
        "a = sum([[1], [2]], [])\nb = dict(zip('ab', reversed(sorted([2, 1]))))",
        "a = dict(b=dict(c=1), d=2)\na.update(b=dict(e=2))\nf = a.pop('d')\ng = a | dict(h=1)",
        "import copy\na = [[1]]\nb = copy.deepcopy(a)\nc = copy.copy(a)\na[0].insert(0, 2)",
        "from math import ceil, pi\nimport math as m\na = ceil(m.sqrt(10) * pi)",
        "import os, os.path as osp\na = osp.splitext(os.path.join('a', 'b.c'))",
        "max = 3\na = max\n_b = 1\n__c = 2",
        "a = 1\nif __name__ == '__main__':\n print(open('x'))",
    ],
)
def test_statements_mean_what_they_mean_in_python(text):
    assert repr(parse_config(text, name="text")) == repr(executed(text))


def _compound(inner):
    operators = ["+", "-", "*", "/", "//", "%", "<", "==", "in", "and", "or", "|"]
    forms = [f"({{}} {operator} {{}})" for operator in operators] + [
        "[{}, *{}]",
        "({}, {})",
        "{{{}: {}}}",
        "dict(a={}, **{})",
        "list({})[{}]",
        "[{}][::{}]",
        "[(x, {}) for x in {} if x]",
        "(-{} if {} else 0)",
        "max({}, {})",
        "sum({}, {})",
        "str({}).count({})",
        "'{{}}{{!r}}'.format({}, {})",
    ]
    return st.builds(str.format, st.sampled_from(forms), inner, inner)


ATOMS = ["0", "1", "3", "(-2)", "0.5", "None", "True", "'a'", "'%s'", "[1, 2]", "()", "{'k': 1}"]


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(st.recursive(st.sampled_from(ATOMS), _compound, max_leaves=6))
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_expressions_succeed_and_fail_as_in_python(expression):
    text = f"a = {expression}"
    try:
        expected = executed(text)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        with pytest.raises(RequestError, match="text, line 1"):
            parse_config(text, name="text")
    else:
        assert repr(parse_config(text, name="text")) == repr(expected)


def test_ranges_become_lists():
    assert parse_config("gpu_ids = range(0, 2)", name="text") == {"gpu_ids": [0, 1]}


def test_tensorrt_constants_read_as_their_names():
    text = "import tensorrt as trt\nparam = dict(log_level=trt.Logger.INFO)"
    assert parse_config(text, name="text") == {"param": {"log_level": "INFO"}}


def test_custom_imports_are_only_data():
    config = parse_config("custom_imports = dict(imports=['absent'])", name="text")
    assert config == {"custom_imports": {"imports": ["absent"]}}


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("a = 1\nb = = 2", 2, "not valid Python"),
        ("a = dict(\n b=1,\n c=size)", 3, "`size` is not defined"),
        ("a = [\n 1 / 0]", 2, "division by zero"),
        ("a = []\nb = a[3]", 2, "out of range"),
        ("a = {}\nb = a['k']", 2, "'k'"),
        ("a = {}\nb = a.k", 2, "no attribute 'k'"),
        ("a = dict(b=1,\n b=2)", 2, "`b` is given twice"),
        ("a, b = 1, 2, 3", 1, "3 values"),
        ("a = 1\na()", 2, "cannot be called"),
        ("a = 1\nbreak", 2, "outside a loop"),
        ("assert 1 > 2, 'too small'", 1, "too small"),
        ("a = _base_.b", 1, "nothing named 'b'"),
        ("a = 1\nb = {{_base_.c}}", 2, "no base defines c"),
        ('{"a": 1}', 1, "JSON"),
        ("a: 1", 1, "YAML"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_trust_is_not_suggested(text, line, cause, trust):
    with pytest.raises(RequestError) as caught:
        parse_config(text, name="model.pth", trust=trust)
    assert caught.value.cause.startswith(f"model.pth, line {line}: ")
    assert cause in caught.value.cause
    assert caught.value.fix
    assert "--trust-config" not in caught.value.fix
