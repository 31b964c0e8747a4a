"""The engine under sanitizers (`nox -s sanitizers`), and on Arm under qemu (`nox -s arm`)."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

import graphport
from graphport_native import _build, _engine
from manual.pages import blocks
from native import networks
from openmmlab.tiny import ALL_MODELS
from support import PHOTOS, reduced
from support.seeded import assert_same_detections

DRIVER = Path(__file__).with_name("driver.c")
#: The flags of gcc for each build of the kernels.
X86 = {
    "avx512_vnni": "-march=x86-64-v4 -mavx512vnni",
    "avx512": "-march=x86-64-v4",
    "avx_vnni": "-march=x86-64-v3 -mavxvnni",
    "avx2": "-march=x86-64-v3",
    "portable": "",
}
BUILDS = [*(("sanitized", name) for name in X86), ("arm", "neon_dot"), ("arm", "portable")]
SIZES = [(1, 1), (1, 300), (300, 1), (2, 3), (96, 96), (192, 192), (97, 61), (333, 500), (9000, 5)]


def qemu(cpu="neoverse-n1"):
    root = Path(os.environ["GRAPHPORT_ARM_ROOT"])
    return [root / "usr/bin/qemu-aarch64-static", "-cpu", cpu, "-L", root]


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    """zig has no AddressSanitizer, so this is the system's compiler."""
    folder, compiler = tmp_path_factory.mktemp("sanitized"), os.environ.get("CXX", "g++")
    checks = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    jobs = {path.stem: [path, "-ffp-contract=off"] for path in _build.SOURCES.glob("*.cc")}
    for name, flags in X86.items():
        jobs[name] = [_build.SOURCES / "kernels/all.cc", f"-DKERNELS={name}", *flags.split()]
    jobs["driver"] = ["-xc", DRIVER, "-I", _build.SOURCES]

    def compile_one(name):
        command = [compiler, "-O1", "-g1", "-w", *checks, "-c", *jobs[name], "-o", f"{name}.o"]
        subprocess.run(command, cwd=folder, check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, jobs))
    subprocess.run([compiler, *checks, *(f"{name}.o" for name in jobs)], cwd=folder, check=True)
    return [folder / "a.out"]


@pytest.fixture(scope="session")
def arm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    target = _build.full_target("aarch64")
    _build.link(target, Path(shutil.copy(DRIVER, folder)), folder / "driver", "-pie")
    return [*qemu(), folder / "driver"]


@pytest.fixture(params=BUILDS, ids="-".join)
def run(request, tmp_path):
    """Runs pairs of a table and an input. For each it gives the status, and the floats."""
    build, kernels = request.param
    if build == "sanitized" and kernels not in _engine.supported_kernels():
        pytest.skip(f"not run: this CPU lacks {kernels}")
    program = request.getfixturevalue(build)

    def run(jobs, threads):
        lines = []
        for n, (table, x) in enumerate(jobs):
            (tmp_path / f"{n}.layers").write_bytes(table)
            x.tofile(tmp_path / f"{n}.in")
            height, width = x.shape[:2] if x.dtype == np.uint8 else x.shape[2:]
            lines.append(f"{n}.layers {n}.in {n}.out {width} {height} {int(x.dtype == np.uint8)}\n")
        env = {"ASAN_OPTIONS": "allocator_may_return_null=1:max_allocation_size_mb=256"}
        command = [*program, kernels, str(threads)]
        done = subprocess.run(
            command, input="".join(lines), cwd=tmp_path, env=env, text=True, capture_output=True
        )
        statuses = list(map(int, done.stdout.split()))
        assert (done.returncode, len(statuses)) == (0, len(lines)), done.stderr[-3000:]
        return [(s, np.fromfile(tmp_path / f"{n}.out", np.float32)) for n, s in enumerate(statuses)]

    return run


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    return networks.cases(tmp_path_factory.mktemp("networks"), 150)


@pytest.fixture(scope="session")
def bundles(detector, tmp_path_factory):
    """With each kind of resizing and of head, and one in INT8."""
    folder = tmp_path_factory.mktemp("bundles")
    int8 = {"precision": "int8", "images": reduced.crops(folder / "photos", 8), "verify": False}
    sources = [(detector.path, {"size": 96}), (detector.path, {"size": 96, **int8})]
    sources += [(ALL_MODELS["yolov5"].save(folder), {"size": 96})]
    sources += [("timm/resnet18.a1_in1k", {"size": 32})]
    return [
        graphport.convert(source, folder / str(n), backend="native", **options)
        for n, (source, options) in enumerate(sources)
    ]


def table_of(bundle):
    return (bundle.path / "native/model.layers").read_bytes()


@pytest.mark.parametrize("threads", [1, 3])
def test_random_networks(run, threads, cases):
    outcomes = run([(case.table.read_bytes(), case.x) for case in cases], threads)
    for case, (status, values) in zip(cases, outcomes, strict=True):
        assert status == 0
        parts = np.split(values, np.cumsum([each.size for each in case.wanted.values()])[:-1])
        pairs = zip(case.wanted.items(), parts, strict=True)
        case.check({name: part.reshape(wanted.shape) for (name, wanted), part in pairs})


def test_images_of_odd_sizes(run, bundles):
    images = [cv2.resize(cv2.imread(str(PHOTOS[0])), size) for size in SIZES]
    for bundle in bundles:
        outcomes = run([(table_of(bundle), image) for image in images], 2)
        assert [status for status, _ in outcomes] == [0] * len(images)
        # Other rounding changes single bytes in INT8, and so the later layers.
        limit = 0.05 if bundle.manifest.precision == "int8" else 1e-4
        wanted, (_, values) = graphport.load(bundle)(images[-2]), outcomes[-2]
        best = values[4] if bundle.manifest.task == "detection" else values.max()
        assert best == pytest.approx(wanted.scores[0], abs=limit)


def test_forged_tables(run, cases, bundles):
    random, image = np.random.default_rng(0), cv2.resize(cv2.imread(str(PHOTOS[0])), (70, 50))
    jobs = [(networks.damaged(case.table.read_bytes(), random), case.x) for case in cases]
    for bundle in bundles[:2]:
        table = table_of(bundle)
        jobs += [(networks.damaged(table, random, last), image) for last in (0, 130) * 20]
    assert {0, 4} <= {status for status, _ in run(jobs, 1)}


@pytest.mark.parametrize("cpu", ["neoverse-n1", "cortex-a53"])
def test_the_delivered_library_on_arm(cpu, bundles, out):
    """The second CPU has no dot products."""
    graphport.convert(bundles[0].path, out, backend="native", native_target="aarch64")
    (source := out / "native/detect.c").write_text(blocks("native", "c")[0])
    words = ["detect.c", "-L.", "-lmodel", "-o", "detect"]
    _build._zig(_build.full_target("aarch64"), words, source.parent)
    image = cv2.resize(cv2.imread(str(PHOTOS[0])), (333, 201))
    command = [*qemu(cpu), "-E", "LD_LIBRARY_PATH=.", "detect", "333", "201"]
    printed = subprocess.check_output(command, cwd=source.parent, input=image.tobytes())
    rows = np.array([line.split()[1:] for line in printed.decode().splitlines()], float)
    wanted = graphport.load(bundles[0])(image)
    assert_same_detections(rows[:, 1:], rows[:, 0], np.zeros(len(rows)), wanted)
