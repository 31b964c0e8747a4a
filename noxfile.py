"""`nox` runs lint, site, types and tests. The other sessions are sweeps, run by name."""

import os
import re
import shutil
import sys
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "site", "types", "tests"]
nox.options.reuse_existing_virtualenvs = True

PROJECT = nox.project.load_toml("pyproject.toml")
PLUGINS = sorted(str(path.parent) for path in Path("plugins").glob("*/pyproject.toml"))
BENCHMARKS = sorted(path.stem for path in Path("tests/benchmarks").glob("*.py"))
# Every distribution is named in one command, so the pins find each other and no index is asked.
PINNED = {"GRAPHPORT_PIN_SIBLINGS": "1"}
TORCH = ("torch==2.14.1", "torchvision==0.29.1")
# As the manual has them installed: beside the extra mmdet, without their requirements.
ON_TOP = ("mmpose==1.3.2", "mmocr==1.0.1", "mmagic==1.2.0", "mmrotate==1.0.0rc1")
# Only its protobuf schema is read. Its requirements would hold back onnx's.
TRITON_CLIENT = "tritonclient>=2.50"
# Only the server's program is used. Its Python backend was compiled for numpy 1.
TRITON_SERVER = "nvidia-pytriton==0.7.0"
# Rockchip's pins, but for its old torch. It gets the development environment's, which is gigabytes.
RKNN = ("numpy==1.26.4", "onnx==1.18.0", "protobuf==4.25.4", "setuptools<80", "scipy", "psutil")
RKNN += ("opencv-python-headless<4.12", "onnxruntime", "fast-histogram", "ruamel.yaml", "tqdm")
INSIGHTFACE = ("insightface==2.1", "onnxruntime")
# mmdeploy's SDK was compiled for numpy 1.
MMDEPLOY_SDK = ("mmdeploy-runtime==1.3.1", "numpy<2", "opencv-python-headless<4.12")
# Libraries are installed without bytecode, as few of their files are ever imported. Python must
# then be free to cache it, or each command that a test starts would compile them again.
ENV = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": ""}
# ONNX Runtime has no wheels for a later one.
PYTHONS = {"OLDEST": "3.10", "NEWEST": "3.14"}
# Debian 12's packages for a Python on Arm.
ARM_PYTHON = (
    "python3.11-minimal libpython3.11-minimal libpython3.11-stdlib libc6 libstdc++6 libgcc-s1 "
    "zlib1g libexpat1 libffi8 libgomp1 libssl3 libbz2-1.0 liblzma5"
)
NODE_PACKAGES = ("onnxruntime-web", "eslint@9", "@eslint/js@9", "globals")
CONDA_CPP = "python libopencv=*=headless* onnxruntime-cpp=*=*cpu*"
NCNN_LEFT_OUT = "OPENMP BUILD_BENCHMARK BUILD_TOOLS BUILD_EXAMPLES"
RELEASE = "60eaebb"
CONDA_2023 = "python=3.11 mmcv=2.0.1=cpu* pytorch=2.0.*=cpu* torchvision=*=cpu* pip"
PIP_2023 = (
    "mmdet==3.3.0 mmyolo==0.6.0 mmpretrain==1.2.0 mmsegmentation==1.2.2 mmengine==0.10.7 "
    "ftfy regex numpy<2 opencv-python<4.12 setuptools<80"
)

_prepared: set[str] = set()


def group(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *names)


def editable(*folders: str) -> list[str]:
    return [word for folder in folders for word in ("-e", folder)]


def shared_python(
    session: nox.Session, name: str, *requirements: str, alone: tuple[str, ...] = ()
) -> str:
    """The Python of an environment that sessions share, as one with torch takes gigabytes."""
    folder = Path(".nox", name).resolve()
    python = str(folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    if name not in _prepared:
        if not Path(python).exists():
            session.run_install(sys.executable, "-m", "venv", str(folder))
        install = (python, "-m", "pip", "install", "--no-compile")
        session.run_install(*install, *requirements, env=PINNED, silent=True)
        if alone:
            session.run_install(*install, "--no-deps", *alone, silent=True)
        _prepared.add(name)
    return python


def development_python(session: nox.Session) -> str:
    tools = group("types", "test", "packaging")
    ours = editable(".[all,qnn,tensorrt-rtx,ultralytics]", *PLUGINS)
    return shared_python(
        session, "development", *TORCH, *tools, *ours, alone=(*ON_TOP, TRITON_CLIENT)
    )


def client_pythons(session: nox.Session) -> dict[str, str]:
    """The environments of the real programs that the tests give our files to."""
    pythons = {"GRAPHPORT_INSIGHTFACE_PYTHON": shared_python(session, "insightface", *INSIGHTFACE)}
    if sys.platform == "linux" and sys.version_info < (3, 12):  # where both have wheels
        pythons["GRAPHPORT_MMDEPLOY_PYTHON"] = shared_python(session, "mmdeploy", *MMDEPLOY_SDK)
        pythons["GRAPHPORT_TRITON_PYTHON"] = shared_python(
            session, "triton", "numpy<2", "onnxruntime", alone=(TRITON_SERVER,)
        )
        pythons["GRAPHPORT_RKNN_PYTHON"] = rknn_python(session)
    if shutil.which("npm"):
        folder = Path(".nox/web").resolve()
        install = ("install", "--prefix", str(folder), "--no-audit", "--no-fund", *NODE_PACKAGES)
        session.run_install("npm", *install, "--ignore-scripts", silent=True)
        pythons["GRAPHPORT_NODE_MODULES"] = str(folder / "node_modules")
    if shutil.which("micromamba") and shutil.which("cmake"):
        pythons["GRAPHPORT_CPP_PREFIX"] = cpp_libraries(session)
    return pythons


def cpp_libraries(session: nox.Session) -> str:
    """A folder with OpenCV, ONNX Runtime and ncnn, for the C++ clients."""
    folder = Path(conda_python(session, "cpp", CONDA_CPP)).parents[1]
    if not (folder / "lib/libncnn.a").exists():  # nobody packages it, but its sdist has it all
        with tempfile.TemporaryDirectory() as scratch:
            build_ncnn(session, Path(scratch), folder)
    return str(folder)


def build_ncnn(session: nox.Session, scratch: Path, prefix: Path) -> None:
    python = development_python(session)
    code = "import importlib.metadata as m; print(m.version('ncnn'))"
    version = session.run(python, "-c", code, silent=True).strip()
    # Not with pip, which refuses this sdist: its version is the day on which it is built.
    index = "https://pypi.org/simple/ncnn/"
    with urllib.request.urlopen(index) as page:
        link = re.search(rf'href="([^"]*/ncnn-{re.escape(version)}\.tar\.gz)', page.read().decode())
    archive, _ = urllib.request.urlretrieve(urllib.parse.urljoin(index, link[1]), scratch / "a.tgz")
    shutil.unpack_archive(archive, scratch)
    settings = [f"-DNCNN_{part}=OFF" for part in NCNN_LEFT_OUT.split()]
    # For a CPU for which it has no kernels, it builds in half a minute and not in ten.
    settings += ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=s390x"]
    settings += ["-DCMAKE_BUILD_TYPE=None", "-DCMAKE_CXX_FLAGS=-O1"]
    settings += [f"-DCMAKE_INSTALL_PREFIX={prefix}", "-DCMAKE_INSTALL_LIBDIR=lib"]
    source, build = scratch / f"ncnn-{version}", scratch / "build"
    session.run_install("cmake", "-S", source, "-B", build, *settings, silent=True)
    jobs = f"-j{os.cpu_count()}"
    session.run_install("cmake", "--build", build, jobs, "--target", "install", silent=True)


def rknn_python(session: nox.Session) -> str:
    python = shared_python(session, "rknn", *RKNN, alone=("rknn-toolkit2",))
    own, lent = (next(Path(".nox", n).glob("lib/*/site-packages")) for n in ("rknn", "development"))
    (own / "torch.pth").write_text(str(lent.resolve()))
    return python


def pytest(session: nox.Session, python: str, *arguments: str, **env: str) -> None:
    # A thread for each test process: they would only fight over the cores.
    env = {**ENV, "OMP_NUM_THREADS": "1", **env}
    session.run(python, "-m", "pytest", "-n", "auto", "--maxprocesses", "4", *arguments, env=env)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all Python, the import rules, and clang's tools on the native engine."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", env={"PYTHONPATH": os.pathsep.join(["core", *PLUGINS])})
    engine = Path("plugins/native/graphport_native/engine")
    sources = [*engine.parent.rglob("*.[ch]"), *engine.rglob("*.cc"), Path("tests/native/driver.c")]
    sources += [*Path("plugins/client").rglob("*.h"), *Path("tests/client").rglob("*.h")]
    session.run("clang-format", "--dry-run", "--Werror", *sources, log=False)
    flags = ("-std=c++17", "-nostdinc++", "-DKERNELS=portable")
    session.run("clang-tidy", "--quiet", *engine.rglob("*.cc"), "--", *flags, log=False)


@nox.session
def site(session: nox.Session) -> None:
    """The manual as a searchable site, in dist/site. Any broken link fails it."""
    session.install(*group("site"))
    session.run("mkdocs", "build")


@nox.session(python=False)
def types(session: nox.Session) -> None:
    """mypy on the sources."""
    session.run(development_python(session), "-m", "mypy")


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """pytest. Arguments after -- go to it."""
    pytest(session, development_python(session), *session.posargs, **client_pythons(session))


@nox.session(python=False)
def long(session: nox.Session) -> None:
    """The tests that `tests` leaves out for their time."""
    python, arguments = development_python(session), ("-m", "long", *session.posargs)
    pytest(session, python, *arguments, **client_pythons(session))


@nox.session(python=False)
def matrix(session: nox.Session) -> None:
    """Combinations of size, batch, outputs, embedded pre-processing and opset."""
    pytest(session, development_python(session), "tests/vision/sweep_matrix.py", *session.posargs)


@nox.session(python=False)
def trained(session: nox.Session) -> None:
    """Trained models and full-size golden cases. It needs the reference data."""
    sweeps = ("tests/openmmlab/sweep_trained_detectors.py", "tests/yolo_world/sweep_golden.py")
    pytest(session, development_python(session), *sweeps, *session.posargs)


@nox.session(python=False)
@nox.parametrize("name", [nox.param(name, id=name) for name in BENCHMARKS])
def benchmark(session: nox.Session, name: str) -> None:
    """A script of tests/benchmarks. Arguments after -- go to it."""
    script = f"tests/benchmarks/{name}.py"
    session.run(development_python(session), script, *session.posargs, env=ENV)


@nox.session(python=False)
def zoo(session: nox.Session) -> None:
    """Every OpenMMLab model of the support table. Arguments after -- replace --write-docs."""
    arguments = session.posargs or ["--write-docs"]
    session.run(development_python(session), "tests/openmmlab/zoo.py", *arguments, env=ENV)


@nox.session(python=False)
def random_configs(session: nox.Session) -> None:
    """Twenty stock configs from outside the support table. Give --seed N after -- for others."""
    script = "tests/openmmlab/sweep_random_configs.py"
    session.run(development_python(session), script, *session.posargs, env=ENV)


@nox.session(python=False)
def habits(session: nox.Session) -> None:
    """A thousand small modules that are composed at random. Give another number after --."""
    session.run(development_python(session), "tests/modules/habits.py", *session.posargs, env=ENV)


@nox.session(python=False)
def docs(session: nox.Session) -> None:
    """The parts of the manual that are made from the code."""
    python = development_python(session)
    for script in ("kit/hook_reference", "manual/cli_reference", "compatibility/surface"):
        session.run(python, f"tests/{script}.py", env=ENV)
    with Path("docs/reference/manifest.schema.json").open("w", encoding="utf-8") as file:
        session.run(python, "-m", "graphport", "schema", stdout=file, stderr=None)


@nox.session(python=False)
def devices(session: nox.Session) -> None:
    """The tables of backends for phones and boards. It needs the reference data, and hours."""
    python, env = development_python(session), {**ENV, **client_pythons(session)}
    session.run(python, "tests/devices/sweep.py", *session.posargs, env=env)


@nox.session(python=False)
def arm(session: nox.Session) -> None:
    """ncnn and the native engine on Arm, under qemu. It needs Debian 12, and no root."""
    python, root = development_python(session), Path(".nox/arm").resolve()
    if not (root / "site").exists():
        if not shutil.which("apt-get"):
            session.skip("apt-get is not on the PATH; qemu and Python for Arm come from Debian")
        with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
            Path("partial").mkdir()
            settings = [f"Dir::State::Lists={folder}", f"Dir::Cache={folder}"]
            settings.append("APT::Architectures::=arm64")
            apt = ("apt-get", "-qq", *(f"-o{each}" for each in settings))
            session.run(*apt, "update")
            packages = (f"{name}:arm64" for name in ARM_PYTHON.split())
            session.run(*apt, "download", "qemu-user-static", *packages)
            for package in Path().glob("*.deb"):
                session.run("dpkg", "-x", str(package), str(root))
        wheels = ("--platform", "manylinux_2_28_aarch64", "--python-version", "3.11", "--no-deps")
        target = ("--target", str(root / "site"))
        session.run(python, "-m", "pip", "install", *wheels, *target, "numpy", "ncnn", silent=True)
    sweeps = ("tests/devices/sweep_arm.py", "tests/native/sweep_builds.py", "-k", "arm", "-n0")
    pytest(session, python, *sweeps, *session.posargs, GRAPHPORT_ARM_ROOT=str(root))


@nox.session(python=False)
def sanitizers(session: nox.Session) -> None:
    """The native engine under AddressSanitizer and UBSan. It needs g++ on x86-64."""
    sweep = ("tests/native/sweep_builds.py", "-k", "sanitized", "-n0")
    pytest(session, development_python(session), *sweep, *session.posargs)


def conda_python(session: nox.Session, name: str, packages: str) -> str:
    folder = Path(".nox", name).resolve()
    python = str(folder / "bin/python")
    if not Path(python).exists():
        channel = ("--override-channels", "-c", "conda-forge")
        create = ("micromamba", "create", "-qy", "-p", str(folder))
        session.run_install(*create, *channel, *packages.split())
    return python


def python_of_2023(session: nox.Session, name: str) -> str:
    """An environment with torch 2.0 and compiled mmcv."""
    if not shutil.which("micromamba"):
        session.skip("micromamba is not on the PATH; only conda-forge has that mmcv compiled")
    return conda_python(session, name, CONDA_2023)


@nox.session(python=False)
def installs(session: nox.Session) -> None:
    """Each extra alone, from wheels and from git; other Pythons; wheels for other systems."""
    python = development_python(session)
    session.run_install(python, "-m", "pip", "install", "uv", silent=True)
    pythons = {"GRAPHPORT_TORCH_PYTHON": shared_python(session, "torch", TORCH[0])}
    pythons |= client_pythons(session)
    if shutil.which("micromamba"):
        for age, version in PYTHONS.items():
            found = conda_python(session, f"python{version}", f"python={version}")
            pythons[f"GRAPHPORT_{age}_PYTHON"] = found
    pytest(session, python, "tests/installs/sweep_extras.py", *session.posargs, **pythons)


@nox.session(python=False)
def fuzz(session: nox.Session) -> None:
    """atheris on our parsers. After --: the seconds for each, and then any of their names."""
    python, script = development_python(session), "tests/hardening/fuzz.py"
    session.run_install(python, "-m", "pip", "install", "atheris", silent=True)
    seconds, *targets = session.posargs or ["60"]
    with tempfile.TemporaryDirectory() as folder:
        for target in targets or session.run(python, script, silent=True, stderr=None).split():
            session.run(python, script, target, seconds, env={**ENV, "TMPDIR": folder})


def mmdeploy_python(session: nox.Session) -> str:
    python = python_of_2023(session, "mmdeploy2023")
    for more in (PIP_2023, "onnx==1.17.0 onnxruntime==1.26.0 numpy<2", "mmdeploy==1.3.1 numpy<2"):
        session.run_install(python, "-m", "pip", "install", *more.split(), silent=True)
    return python


@nox.session(python=False)
def mmdeploy_files(session: nox.Session) -> None:
    """ONNX files that mmdeploy itself exports for TensorRT, as sources."""
    arguments = ("tests/onnx/sweep_mmdeploy_files.py", *session.posargs)
    exporter = mmdeploy_python(session)
    pytest(session, development_python(session), *arguments, GRAPHPORT_MMDEPLOY_EXPORTER=exporter)


def released_packages(session: nox.Session, python: str) -> str:
    """A folder with the first release, without its requirements."""
    folder = Path(".nox/release")
    if not folder.exists():
        with tempfile.TemporaryDirectory() as scratch:
            archive, tree = Path(scratch, "release.zip"), Path(scratch, "tree")
            session.run_install("git", "archive", "-o", str(archive), RELEASE)
            shutil.unpack_archive(archive, tree)
            parts = [str(tree), *(str(file.parent) for file in tree.glob("plugins/*/*.toml"))]
            install = (python, "-m", "pip", "install", "--no-deps", "--target", str(folder))
            session.run_install(*install, *parts, env=PINNED, silent=True)
    return str(folder)


@nox.session(python=False)
def bench(session: nox.Session) -> None:
    """graphport beside its peers, for the manual's benchmarks. It needs the reference data."""
    python = development_python(session)
    sides = ["--mmdeploy", mmdeploy_python(session)]
    sides += ["--insightface", shared_python(session, "insightface", *INSIGHTFACE)]
    sides += ["--release", released_packages(session, python)]
    if not session.posargs or "yolo" in " ".join(session.posargs):
        exporters = ("ultralytics==8.4.*", "onnx", "onnxslim", "onnxscript", "onnxruntime")
        exporters += ("openvino", "nncf")
        sides += ["--ultralytics", shared_python(session, "ultralytics", *TORCH, *exporters)]
    session.run(python, "tests/benchmarks/peers/measure.py", *sides, *session.posargs, env=ENV)


@nox.session(python=False)
def stack2023(session: nox.Session) -> None:
    """The openmmlab extra in a training environment with torch 2.0, numpy 1 and compiled mmcv."""
    python = python_of_2023(session, "stack2023")

    def pip(*arguments: str) -> str:
        return session.run(python, "-m", "pip", *arguments, silent=True)

    def stack() -> list[str]:
        lines = pip("list", "--format=freeze").splitlines()
        return [line for line in lines if line.startswith(("torch", "numpy", "mm", "opencv"))]

    pip("install", *PIP_2023.split())
    before = stack()
    pip("install", ".[openmmlab]")
    if (after := stack()) != before:
        session.error(f"the extra changed {before} into {after}")
    session.log(f"unchanged: {' '.join(after)}")
    pip("install", *group("test"))
    checks = "tests/openmmlab/sweep_stack2023.py"
    session.run(python, "-m", "pytest", checks, *session.posargs, env=ENV)


@nox.session(python="3.10")
def oldest(session: nox.Session) -> None:
    """The tests on Python 3.10 with numpy 1.26."""
    tools = group("test", "packaging")
    session.install("numpy==1.26.*", *tools, *editable(".[all]", *PLUGINS), env=PINNED)
    pytest(session, "python", *session.posargs)


@nox.session
def stock_configs(session: nox.Session) -> None:
    """The config reader beside mmengine, on every config that OpenMMLab's wheels hold."""
    session.install("mmengine==0.10.7", *editable(".", "plugins/mmconfig"), env=PINNED)
    codebases = "mmdet==3.3.0 mmyolo==0.6.0 mmpretrain==1.2.0 mmsegmentation==1.2.2"
    session.install("--no-deps", *codebases.split(), *ON_TOP)
    session.run("python", "tests/mmconfig/sweep_stock_configs.py", *session.posargs)


@nox.session
def wheels(session: nox.Session) -> None:
    """Wheels that can be moved, in dist/."""
    session.run(
        "python", "-m", "pip", "wheel", "--no-deps", "-w", "dist", ".", *PLUGINS, env=PINNED
    )
