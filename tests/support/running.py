"""Running the command line, and ONNX files in a stock runtime."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime

from support import warm

PROGRAM = Path(sys.executable).with_name("convert")


def cli(*arguments, status=0, program=None, fresh=False, **settings):
    """``fresh`` asks for a new process with its supervisor, as a user gets."""
    words = list(map(str, arguments))
    if fresh or program or set(settings) - {"cwd"} or not warm.is_possible():
        done = subprocess.run(
            [program or PROGRAM, *words],
            capture_output=True,
            encoding="utf-8",
            timeout=600,
            **settings,
        )
    else:
        done = warm.run(str(PROGRAM), words, **settings)
    assert done.returncode == status, done.stdout + done.stderr
    assert "--debug" in arguments or "Traceback" not in done.stderr
    return done


def output_of(*command, status=0, timeout=300, **settings):
    """Of any other program."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, encoding="utf-8", timeout=timeout, **settings)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def cli_json(*arguments, **settings):
    return json.loads(cli(*arguments, "--json", **settings).stdout)


def run_onnx(path, *inputs):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    feeds = dict(zip((each.name for each in session.get_inputs()), inputs, strict=True))
    return dict(
        zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True)
    )


def declared(path):
    """The shape of each input and output, as the file declares it."""
    graph = onnx.load(path).graph
    return {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def statuses(bundle):
    return {check.name: check.status for check in bundle.manifest.checks}


def forge(bundle, change=lambda manifest: None):
    """Edit a bundle's manifest, and make all of its hashes fit, as an attacker would."""
    path = Path(bundle, "manifest.json")
    manifest = json.loads(path.read_text(encoding="utf-8"))
    change(manifest)
    for name in manifest["files"]:
        manifest["files"][name] = hashlib.sha256(Path(bundle, name).read_bytes()).hexdigest()
    sealed = {k: v for k, v in manifest.items() if k not in ("files", "manifest_sha256")}
    text = json.dumps(sealed, sort_keys=True)
    manifest["manifest_sha256"] = hashlib.sha256(text.encode()).hexdigest()
    path.write_text(json.dumps(manifest), encoding="utf-8")
