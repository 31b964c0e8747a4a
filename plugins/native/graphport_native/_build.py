"""Compiling the engine with zig's C compiler. Each target is compiled once, and then kept."""

from __future__ import annotations

import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import platformdirs
from filelock import FileLock

from graphport.plugin import Availability, GraphportError, Request, install_line, note

SOURCES = Path(__file__).with_name("engine")
#: The builds of the kernels, with zig's names for their CPUs. engine/dispatch.cc chooses one.
KERNELS = {
    "x86_64": {
        "avx512_vnni": "x86_64_v4+avx512vnni",
        "avx512": "x86_64_v4",
        "avx_vnni": "x86_64_v3+avxvnni",
        "avx2": "x86_64_v3",
        "portable": "baseline",
    },
    "aarch64": {"neon_dot": "baseline+v8_2a+dotprod", "portable": "baseline"},
}
_COMMON = ("-O2", "-g0", "-fPIC", "-fvisibility=hidden")
_CXX = ("-std=c++17", "-nostdinc++", "-fno-exceptions", "-fno-rtti", "-Wno-psabi")
#: From this release on, glibc needs no second library for threads.
_GLIBC = 34


def availability(request: Request) -> Availability:
    detail, fix = "", "Choose another backend."
    if sys.platform != "linux" or platform.machine() not in KERNELS:
        detail = "The native engine is for Linux, on x86-64 or 64-bit Arm."
    elif not find_spec("ziglang"):
        detail, fix = "Its compiler, ziglang, is not installed.", install_line("native")
    if detail:
        return Availability(can_compile=False, can_run=False, detail=detail, fix=fix)
    return Availability(detail=f"zig {metadata.version('ziglang')}.")


def full_target(target: str | None = None) -> str:
    """In zig's words. It has this machine's C library, unless it names another."""
    if target and "-" in target:
        return target
    name, version = platform.libc_ver()
    library = f"gnu.2.{min(int(version.split('.')[1]), _GLIBC)}" if name == "glibc" else "musl"
    return f"{target or platform.machine()}-linux-{library}"


def link(target: str, source: Path, output: Path, *flags: str) -> None:
    """A shared library of the engine and a C file, or with other ``flags`` a program."""
    objects = map(str, sorted(_compiled(target).glob("*.o")))
    flags = flags or ("-shared", f"-Wl,-soname,{output.name}")
    words = ["-I", str(SOURCES), "-s", *flags, source.name, *objects, "-o", str(output.absolute())]
    _zig(target, words, source.parent)


def installed_engine() -> Path:
    """The library that graphport itself runs tables with."""
    return _compiled(full_target()) / "engine.so"


@cache
def _compiled(target: str) -> Path:
    """The folder with the engine's object files."""
    digest = hashlib.sha256(metadata.version("ziglang").encode())
    for path in (Path(__file__), *sorted(SOURCES.rglob("*.*"))):
        digest.update(path.read_bytes())
    folder = _cache() / f"{target}-{digest.hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            note(f"The native engine is compiled for {target}. That is needed only once.")
            _compile(target, folder)
            (folder / "done").touch()
    return folder


def _compile(target: str, folder: Path) -> None:
    # Outside the kernels, fused multiply-adds would round otherwise than the reference does.
    jobs = {path.stem: [path.name, "-ffp-contract=off"] for path in SOURCES.glob("*.cc")}
    jobs["engine"].append('-DENGINE_API=__attribute__((visibility("protected")))')
    for name, cpu in KERNELS[target.partition("-")[0]].items():
        jobs[name] = ["kernels/all.cc", f"-DKERNELS={name}", f"-mcpu={cpu}", "-ffp-contract=fast"]
        jobs[name] += ["-mprefer-vector-width=512"] * name.startswith("avx512")

    def compile_one(name: str) -> None:
        _zig(target, ["-c", *_CXX, *jobs[name], "-o", str(folder / f"{name}.o")], SOURCES)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, reversed(jobs)))
    _zig(target, ["-shared", "-s", *(f"{name}.o" for name in jobs), "-o", "engine.so"], folder)


def _zig(target: str, words: Sequence[str], folder: Path) -> None:
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(_cache() / "zig"))
    command = [sys.executable, "-m", "ziglang", "cc", "-target", target, *_COMMON, *words]
    done = subprocess.run(command, cwd=folder, env=os.environ | caches, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace")[:600].strip()
        raise GraphportError(
            f"zig cannot compile for {target}: {said}",
            f"Check --native-target. If it is right, delete {_cache()} and try again.",
        )


def _cache() -> Path:
    return platformdirs.user_cache_path("graphport") / "native"
