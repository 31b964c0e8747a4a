"""Fuzzes one of our parsers with atheris: `fuzz.py TARGET SECONDS`. Run by `nox -s fuzz`.

A parser may give a result or one of our errors. Anything else is a finding, as is an input that
takes 20 seconds or 2 GB. The input is then kept in .nox/fuzz-findings.
"""

import io
import logging
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests/data/format1"
PACKAGES = ["graphport", *(path.name for path in ROOT.glob("plugins/*/graphport_*"))]

with atheris.instrument_imports(include=PACKAGES):
    from graphport import GraphportError
    from graphport._bundle.manifest import read_manifest
    from graphport.graphs import read_graph
    from graphport.plugin import Request, load_plugins, read_arrays
    from graphport_batch._recipe import read_recipe
    from graphport_mmconfig import read_config
    from graphport_mmconfig._overrides import apply_override
    from graphport_torch import read_checkpoint
    from graphport_vision._classification.metrics import read_table
    from graphport_vision._files import named_images
    from graphport_vision._images import read_image
    from graphport_vision.prompts import read_texts

    REGISTRY = load_plugins()

FLAGS = [
    (options, name)
    for command in ("convert", "run")
    for options in REGISTRY.options(command)
    for name in options.model_fields
    if not options.python_only
]
CONFIGS = [
    "import math, os.path as osp\nn = math.ceil(3 / 2)\nname = f'{n:03d}{osp.basename(\"a\")}'",
    "a = dict(b=[x * 2 for x in range(3) if x], c=(1, None))\na['b'][1:] += [*a]\ndel a['c']",
    "a = ['%5s' % 1, '{0[0]}'.format('x'), 'a,b'.split(','), sorted({2, 1}), 2**3 << 1]",
    "_base_ = []\nfor k, v in zip('ab', [1, 2]):\n if v > 1: x = {k: '{{fileDirname}}'}",
]
COCO = '{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [], "categories": []}'


def option(path):
    data = path.read_bytes()
    if data:
        options, name = FLAGS[data[0] % len(FLAGS)]
        Request({name: data[1:].decode(errors="surrogateescape")}).read(options)


def override(path):
    apply_override({"a": [{"b": (1, 2)}, 3], 4: "c"}, path.read_bytes().decode(errors="replace"))


def checkpoint(path):
    read = read_checkpoint(path)
    return read.config_text, read.meta, dict(read.weights)


def saved(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def checkpoints():
    """The old format has no checksum, so that changed bytes reach the pickle."""
    import safetensors.torch
    import torch

    weights = {"a.weight": torch.ones(2, 3).t(), "b": torch.zeros(2, dtype=torch.bfloat16)}
    value = {"state_dict": weights, "meta": {"cfg": "a = 1", "n": np.arange(2), "s": {1.5}}}
    return [
        safetensors.torch.save({"a": torch.ones(2)}, {"k": "v"}),
        saved(lambda file: torch.save(value, file)),
        saved(lambda file: torch.save(value, file, _use_new_zipfile_serialization=False)),
    ]


def arrays():
    return [saved(lambda file, save=save: save(file, np.eye(2))) for save in (np.save, np.savez)]


def images():
    from PIL import Image

    image, exif = Image.radial_gradient("L").resize((6, 4)).convert("RGB"), Image.Exif()
    exif[274] = 6
    kinds = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM")
    return [saved(lambda file, kind=kind: image.save(file, kind, exif=exif)) for kind in kinds]


def graphs():
    import onnx

    model = onnx.parser.parse_model("g (float x) => (float y) <float w = {1}> { y = Add (x, w) }")
    plain, weight = model.SerializeToString(), model.graph.initializer[0]
    weight.data_location = weight.EXTERNAL
    for key, value in (("location", "a.jpg"), ("offset", "0"), ("length", "4")):
        weight.external_data.add(key=key, value=value)
    return [plain, model.SerializeToString()]


#: The file's name, the parser, and what makes the first inputs.
TARGETS = {
    "arrays": ("x.npy", read_arrays, arrays),
    "checkpoint": ("x.pth", checkpoint, checkpoints),
    "coco": ("x.json", lambda path: named_images([path]), lambda: [COCO]),
    "config": ("x.py", read_config, lambda: CONFIGS),
    "graph": ("x.onnx", read_graph, graphs),
    "image": ("x.jpg", read_image, images),
    "labels": (
        "x.csv",
        lambda path: read_table(path, ["cat", "dog"]),
        lambda: ["a.jpg 1\nb.jpg 0", 'file,label,more\n"a.jpg",cat,1\n'],
    ),
    "list": ("x.csv", lambda path: named_images([path]), lambda: ["# c\n1,a.jpg\n2,a.jpg\n"]),
    "manifest": (
        "manifest.json",
        read_manifest,
        lambda: [(STORED / "bundle/manifest.json").read_bytes()],
    ),
    "option": ("x", option, lambda: ["a1..8", "b32x48..64x64", "cx=1..2..3", "d2G", "e1,2,3,4"]),
    "override": ("x", override, lambda: ["a.0.b=[(1,2),'x']", "4=1e3,None"]),
    "recipe": (
        "x.toml",
        lambda path: read_recipe(path, REGISTRY, trusted=False),
        lambda: [(STORED / "recipe.toml").read_bytes()],
    ),
    "texts": ("x.txt", read_texts, lambda: ["cat\nred cup\n", '[["cat", "kitten"], [" "]]']),
}


def main(target, seconds):
    name, parse, seeds = TARGETS[target]
    logging.disable()
    warnings.simplefilter("ignore")
    # Not a context: libFuzzer ends the process itself. nox clears the temporary folder.
    folder = Path(tempfile.mkdtemp())
    (folder / "a.jpg").write_bytes(b"four")
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds()):
        (corpus / str(number)).write_bytes(seed.encode() if isinstance(seed, str) else seed)
    (findings := ROOT / ".nox/fuzz-findings").mkdir(parents=True, exist_ok=True)

    @atheris.instrument_func
    def try_one(data):
        (folder / name).write_bytes(data)
        with suppress(GraphportError):
            parse(folder / name)

    flags = [f"-max_total_time={seconds}", "-seed=1", "-timeout=20", "-rss_limit_mb=2500"]
    flags += ["-verbosity=0", "-print_final_stats=1", f"-artifact_prefix={findings}/{target}-"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else print(*TARGETS)
