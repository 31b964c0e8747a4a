"""A third party's plugin, with one record for each kind of extension. It uses public names only."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from graphport.graphs import input_specs, output_specs
from graphport.plugin import (
    Availability,
    Backend,
    Capabilities,
    Options,
    Pass,
    TensorMap,
    hookimpl,
    option,
    run_in_python,
)

GRAPHPORT_API = 1
NHWC = (0, 2, 3, 1)


class OutsideOptions(Options):
    run_code = ("vendor_python",)

    fault: float = option(0, "Relative error to put into the compiled model.")
    right_at: int | None = option(None, "The only height at which the outputs are not zero.")
    edit_weights: bool = option(False, "Change the module's weights in place.")
    levels: int = option(255, "Levels to which the input is quantized.")
    vendor_python: Path | None = option(None, "The Python that has the vendor's converter.")


def own_file(artifact):
    return artifact.folder / f"{artifact.model.stem}.own"


def session_of(path):
    return onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])


class Runner:
    def __init__(self, artifact, request):
        self.built, self.session = artifact.built, session_of(own_file(artifact))

    def run(self, feeds):
        names = [each.name for each in self.session.get_outputs()]
        outputs = self.session.run(None, dict(feeds))
        if self.built.get("right_at") and self.built["right_at"] != feeds["x"].shape[2]:
            outputs = map(np.zeros_like, outputs)
        return dict(zip(names, outputs, strict=True))

    def close(self):
        del self.session


def copy_graph(artifact, request):
    own_file(artifact).write_bytes(artifact.model.read_bytes())
    return request.read(OutsideOptions).model_dump(include={"fault", "right_at"})


# A backend that starts from PyTorch.
def trace(artifact, request):
    import torch

    conversion = artifact.conversion
    example = [torch.rand(spec.shape_at({})) for spec in conversion.plan.inputs]
    with torch.no_grad():
        if request.read(OutsideOptions).edit_weights:
            next(conversion.model.network.parameters()).mul_(1.5)
        traced = torch.jit.freeze(torch.jit.trace(conversion.model.network, example).eval())
    traced.save(own_file(artifact))
    return {"outputs": conversion.model.outputs, "fault": request.read(OutsideOptions).fault}


class TracedRunner:
    def __init__(self, artifact, request):
        import torch

        self.built, self.module = artifact.built, torch.jit.load(own_file(artifact))

    def run(self, feeds):
        import torch

        inputs = [torch.tensor(each) * (1 + self.built["fault"]) for each in feeds.values()]
        outputs = [each.numpy() for each in self.module(*inputs)]
        return dict(zip(self.built["outputs"], outputs, strict=True))

    def close(self):
        del self.module


# A backend that quantizes by itself.
def calibrate(artifact, request):
    built = copy_graph(artifact, request)
    peak = max(float(np.abs(feed["x"]).max()) for feed in artifact.calibration)
    step = 2 * peak / request.read(OutsideOptions).levels
    return {**built, "step": step, "samples": len(artifact.calibration)}


class QuantizingRunner(Runner):
    def run(self, feeds):
        step = np.float32(self.built["step"])
        return super().run({"x": np.round(feeds["x"] / step) * step})


# A backend with its own names, order and layout.
def map_tensors(artifact):
    graph = onnx.load(artifact.model)
    sides = {"in": input_specs(graph), "out": output_specs(graph)}
    return [
        TensorMap(name=spec.name, backend_name=f"{side}{place}", permutation=NHWC)
        for side, specs in sides.items()
        for place, spec in enumerate(reversed(specs))
    ]


class ChannelsLastRunner(Runner):
    def run(self, feeds):
        assert list(feeds) == [f"in{place}" for place in range(len(feeds))]
        names = [each.name for each in reversed(self.session.get_inputs())]
        planes = [np.moveaxis(each, 3, 1).copy() for each in feeds.values()]
        outputs = list(super().run(dict(zip(names, planes, strict=True))).values())
        return {f"out{n}": np.moveaxis(each, 1, 3) for n, each in enumerate(reversed(outputs))}


# A backend with its own rounding.
class HalfRunner(Runner):
    def run(self, feeds):
        halves = {name: each.astype(np.float16) for name, each in super().run(feeds).items()}
        gain = np.float32(1 + self.built["fault"])
        return {name: each.astype(np.float32) * gain for name, each in halves.items()}


# A converter in another environment.
def convert_elsewhere(artifact, request):
    python = request.read(OutsideOptions).vendor_python
    script = Path(__file__).with_name("vendor_converter.py")
    return run_in_python(python, script, "convert", model=artifact.model, output=own_file(artifact))


# A pass that edits in place, as most ONNX tools do.
def rename_nodes(graph, conversion):
    for node in graph.graph.node:
        node.name = f"outside_{node.output[0]}"
    return graph


@hookimpl
def graphport_passes():
    yield Pass(name="rename", summary="names the nodes", run=rename_nodes)
    yield Pass(name="idle", summary="changes nothing", run=lambda graph, conversion: graph)


@hookimpl
def graphport_backends():
    def backend(name, compile, open, **more):
        common = {"options": (OutsideOptions,), "availability": lambda request: Availability()}
        return Backend(name=name, summary=name, compile=compile, open=open, **common, **more)

    int8 = Capabilities(precisions=frozenset({"int8"}), quantizes=True)
    fixed = Capabilities(dynamic_shapes=False)
    yield backend("traced", trace, TracedRunner, framework="torch", capabilities=fixed)
    yield backend("quantizing", calibrate, QuantizingRunner, capabilities=int8)
    graph_in_int8 = Capabilities(precisions=frozenset({"fp32", "int8"}))
    yield backend("plain", copy_graph, Runner, capabilities=graph_in_int8)
    yield backend("nhwc", copy_graph, ChannelsLastRunner, map_tensors=map_tensors)
    yield backend("half", copy_graph, HalfRunner, capabilities=Capabilities(tolerance=0.05))
    yield backend("half-undeclared", copy_graph, HalfRunner)
    yield backend("elsewhere", convert_elsewhere, Runner)
