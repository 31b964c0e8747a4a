"""Compare the reader with mmengine on every config that the OpenMMLab packages ship.

Needs mmengine and the packages below, which may be installed without their dependencies.
Exits with 1 if a config is read differently, or by only one of the two. A file that imports a
library is excused: it needs --trust-config.
"""

import argparse
import pickle
import sys
import warnings
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from mmengine import Config

from graphport.plugin import GraphportError
from graphport_mmconfig import read_config

PACKAGES = ("mmdet", "mmyolo", "mmpretrain", "mmseg", "mmpose", "mmocr", "mmagic", "mmrotate")


def stock_configs():
    for package in PACKAGES:
        spec = find_spec(package)
        paths = spec and sorted(Path(spec.origin).parent.glob(".mim/configs/**/*.py"))
        if not paths:
            sys.exit(f"{package} is not installed with its configs.")
        yield from paths


def canonical(value):
    """A form whose equality also holds types and the order of keys."""
    if isinstance(value, dict):
        return "dict", [(key, canonical(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | range):
        return "tuple" if isinstance(value, tuple) else "list", [canonical(item) for item in value]
    return repr(sorted(value) if isinstance(value, set) else value)


def read_with_mmengine(path):
    """The canonical values, or None if mmengine cannot give them."""
    try:
        return canonical(dict(Config.fromfile(path, import_custom_modules=False).items()))
    except Exception:
        return None


def compare(path, expected):
    """The outcome, whether it is acceptable, and what to say about it."""
    try:
        actual = canonical(read_config(path))
    except GraphportError as error:
        if expected is None:
            return "refused by both", True, error.cause
        if "--trust-config" in error.fix and imports_a_library(path):
            return "imports a library", True, error.cause
        return "refused only here", False, error.cause
    if expected is None:
        return "refused only by mmengine", False, str(path)
    if actual != expected:
        return "different", False, str(path)
    return "equal", True, ""


def imports_a_library(path):
    starts = ("import argparse", "import mm", "from mm")
    return any(line.startswith(starts) for line in path.read_text("utf-8").splitlines())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="file that keeps mmengine's results")
    cache = parser.parse_args().cache
    warnings.simplefilter("ignore")
    if cache and cache.exists():
        expected = pickle.loads(cache.read_bytes())
    else:
        expected = {path: read_with_mmengine(path) for path in stock_configs()}
        if cache:
            cache.write_bytes(pickle.dumps(expected))
    counts = Counter()
    passed = True
    for path in stock_configs():
        outcome, acceptable, detail = compare(path, expected[path])
        counts[outcome] += 1
        passed &= acceptable
        if detail:
            print(f"{outcome}: {detail}")
    print(f"{counts.total()} configs: {dict(counts)}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
