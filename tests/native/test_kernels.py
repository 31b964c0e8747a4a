"""The engine on each instruction set. sweep_builds.py has the same under sanitizers, and on Arm."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest

import graphport
from graphport.plugin import GraphportError, Request, RequestError
from graphport.testing import BackendSuite
from native import networks
from support import graphs


class TestConformance(BackendSuite):
    backend = "native"


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return networks.cases(tmp_path_factory.mktemp("networks"), 150)


def opened(case, **options):
    return closing(replace(case.target, request=Request(options)).open())


@pytest.mark.parametrize("kernels", networks.KERNELS)
def test_random_networks(kernels, cases):
    try:
        opened(cases[0], native_kernels=kernels)
    except RequestError:
        pytest.skip(f"not run: this CPU lacks {kernels}")
    for case in cases:
        for threads in (1, 3):
            with opened(case, native_kernels=kernels, threads=threads) as runner:
                case.check(runner.run({"x": case.x}))
                case.check(runner.run({"x": case.x}))  # on the memory that the first run left


def test_calls_may_overlap(cases):
    case = max(cases, key=lambda each: each.x.size)
    inputs = [case.x * factor for factor in range(32)]
    with opened(case, threads=2) as runner, ThreadPoolExecutor(4) as pool:
        wanted = [runner.run({"x": x}) for x in inputs]
        np.testing.assert_equal(list(pool.map(lambda x: runner.run({"x": x}), inputs)), wanted)


def test_a_damaged_table_is_refused(tmp_path):
    case, random = networks.in_integers(1, tmp_path), np.random.default_rng(0)
    table = case.table.read_bytes()
    changed = [table[:end] for end in (0, 3, 31, len(table) // 2, -4, -1)] + [table + b"\0"]
    for place in (*range(32), *random.integers(len(table), size=100)):
        changed.append(table[:place] + bytes([table[place] ^ 4]) + table[place + 1 :])
    for each in changed:
        case.table.write_bytes(each)
        with pytest.raises(GraphportError, match="table of layers is damaged"):
            opened(case)


def test_a_forged_table_gives_a_result_or_an_error(tmp_path):
    random, ran = np.random.default_rng(0), 0
    for case in networks.cases(tmp_path, 10):
        table = case.table.read_bytes()
        for _ in range(40):
            case.table.write_bytes(networks.damaged(table, random))
            with suppress(GraphportError), opened(case, threads=1) as runner:
                ran += bool(runner.run({"x": case.x}))
    assert 0 < ran < 20 * 40


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("y = Hardmax (x)", r"operators: Hardmax \(node 'Hardmax_0'\)"),
        ("y = Transpose <perm = [0, 2, 1, 3]> (x)", "Transpose with cells that move"),
        ("y = Softmax <axis = 1> (x)", "Softmax with an input that is not"),
        ("y = Div (x, x)", "Div with these two inputs"),
    ],
)
def test_what_it_lacks_is_named(body, named, tmp_path, out):
    text = f"g (float[1, 4, 4, 4] x) => (float[1, 4, 4, 4] y) {{ {body} }}"
    with pytest.raises(RequestError, match=named):
        graphport.convert(graphs.write(tmp_path / "net.onnx", text), out, backend="native")
