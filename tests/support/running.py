"""Running the command line, and ONNX files in a stock runtime."""

import json
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime

PROGRAM = Path(sys.executable).with_name("convert")


def cli(*arguments, status=0, program=PROGRAM, **settings):
    done = subprocess.run(
        [program, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        timeout=600,
        **settings,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "--debug" in arguments or "Traceback" not in done.stderr
    return done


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
