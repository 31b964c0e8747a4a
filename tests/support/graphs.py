"""Small ONNX files."""

import onnx


def write(path, text, opset=13):
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}'), path
    )
    return path


def write_plain(path):
    return write(
        path,
        """plain (float[n, 3, h, w] x) => (float[n, 3] y) {
            two = Constant <value = float {2.0}> ()
            four = Mul (two, two)
            scaled = Mul (x, four)
            y = ReduceMax <axes = [2, 3], keepdims = 0> (scaled)
        }""",
    )
