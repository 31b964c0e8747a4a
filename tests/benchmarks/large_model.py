"""Peak memory for a seeded ViT-H of 2.5 GB, as a multiple of its weights.

Each way is a whole process, and its children count. So does the caller's own module, where that is
the source. Fails if a way does, or if one with the default backend takes over four times the
weights. It needs 14 GB of memory, and 25 GB in the temporary folder. Name ways to run only those.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import PHOTOS
from support.measuring import measure

MOST = 4
# A small input keeps the arithmetic short. The weights are what is measured.
NAME, SIDE = "vit_huge_patch14_224", 56
MODULE = f"""
import timm, torch
torch.manual_seed(0)
module = timm.create_model("{NAME}", img_size={SIDE}, num_classes=1000, exportable=True).eval()
example = torch.rand(1, 3, {SIDE}, {SIDE})
"""
CONFIG = {
    "architecture": NAME,
    "num_classes": 1000,
    "model_args": {"img_size": SIDE},
    "pretrained_cfg": {
        "input_size": [3, SIDE, SIDE],
        "fixed_input_size": True,
        "mean": [0.5] * 3,
        "std": [0.5] * 3,
    },
}
SOURCES = {
    "timm": "from safetensors.torch import save_file\n"
    "save_file(module.state_dict(), 'timm/model.safetensors')",
    "onnx": "torch.onnx.export(module, (example,), 'onnx/model.onnx', dynamo=False)",
}
CONVERT = "import graphport\ngraphport.convert(module, 'out', example_inputs=example{})"


def command(words):
    return ["-m", "graphport", *words.split()]


#: The ways after the first use its bundle.
WAYS = {
    "checkpoint": command("timm -o bundle"),
    "run": [*command("run bundle"), PHOTOS[0]],
    "verify": command("verify bundle"),
    "inspect": command("inspect bundle"),
    "bundle": command("bundle -o out"),
    "openvino": command("bundle -o out --backend openvino"),
    "checkpoint-dynamo": command("timm -o out --exporter dynamo"),
    "module": ["-c", MODULE + CONVERT.format("")],
    "module-dynamo": ["-c", MODULE + CONVERT.format(", exporter='dynamo'")],
    "onnx": command("onnx/model.onnx -o out"),
}


def main(ways):
    if unknown := set(ways) - set(WAYS):
        sys.exit(f"No such way: {', '.join(unknown)}. There are: {', '.join(WAYS)}.")
    if any("bundle" in WAYS[way] for way in ways):
        ways = dict.fromkeys(["checkpoint", *ways])
    with tempfile.TemporaryDirectory() as name:
        folder, over = Path(name), []
        for source in SOURCES:
            (folder / source).mkdir()
        (folder / "timm/config.json").write_text(json.dumps(CONFIG))
        writers = [SOURCES["timm"], SOURCES["onnx"] * ("onnx" in ways)]
        measure(sys.executable, "-c", "\n".join([MODULE, *writers]), cwd=folder)
        weights = (folder / "timm/model.safetensors").stat().st_size
        print(f"The weights have {weights / 1e9:.2f} GB.")
        for way in ways:
            cost = measure(sys.executable, *WAYS[way], cwd=folder)
            if (ratio := cost.memory / weights) > MOST and "--backend" not in WAYS[way]:
                over.append(way)
            memory = f"{cost.memory / 1e9:5.1f} GB {ratio:4.1f} times"
            print(f"{way:18} {cost.seconds:4.0f} s {memory}", flush=True)
            shutil.rmtree(folder / "out", ignore_errors=True)
    if over:
        sys.exit(f"Over {MOST} times the weights: {', '.join(over)}.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(WAYS))
