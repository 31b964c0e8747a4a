"""Declares the MNN backend."""

from collections.abc import Iterator

from graphport.plugin import Backend, Capabilities, Library, deferred, hookimpl

GRAPHPORT_API = 1

_SNIPPET = """\
import MNN

net = MNN.nn.load_module_from_file(str(folder / "mnn/model.mnn"), input_names, names)
expr = MNN.expr
kinds = {"f": (expr.float, "f4"), "i": (expr.int, "i4"), "u": (expr.uint8, "u1")}
# For each input:
variables = []
for array in map(feeds.get, input_names):
    kind, dtype = kinds[array.dtype.kind]
    variables.append(expr.const(array.astype(dtype, "C"), array.shape, expr.NCHW, kind))
results = [expr.convert(each, expr.NCHW) for each in net.forward(variables)]
outputs = {name: each.read().copy() for name, each in zip(names, results)}
"""


@hookimpl
def graphport_backends() -> Iterator[Backend]:
    yield Backend(
        name="mnn",
        summary="an MNN file, for phones and boards",
        capabilities=Capabilities(
            precisions=frozenset({"fp32", "fp16", "int8"}),
            own_precisions=frozenset({"fp16"}),
            # By default MNN uses Winograd's largest tiles. They move YOLO11n's scores by 2e-3,
            # against 7e-6 without them, and no setting in the file switches them off.
            rounding=4e-3,
            full_range_int8=True,
            int8_operators=frozenset({"Conv"}),
        ),
        availability=deferred("graphport_mnn._library:availability"),
        compile=deferred("graphport_mnn._compile:compile_graph"),
        open=deferred("graphport_mnn._runner:ModuleRunner"),
        snippet=_SNIPPET,
    )


@hookimpl
def graphport_libraries() -> Iterator[Library]:
    yield Library(name="MNN", summary="it converts and runs MNN files", distributions=("MNN",))
