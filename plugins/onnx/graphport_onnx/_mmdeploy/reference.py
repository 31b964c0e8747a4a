"""Running a file of mmdeploy's unchanged: its own nodes in numpy, the rest in ONNX Runtime."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx import helper

from graphport.plugin import Tensors
from graphport_onnx._mmdeploy.definitions import DEFINITIONS
from graphport_onnx._mmdeploy.nodes import DOMAINS, attributes
from graphport_onnx._runtime import SourceRunner, reads


class PiecewiseRunner:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, graph = model, model.graph
        self._outputs = [value.name for value in graph.output]
        #: Odd stages hold mmdeploy's nodes, and even ones the standard nodes between them.
        self._stages: dict[int, list[onnx.NodeProto]] = defaultdict(list)
        self._last_read = dict.fromkeys(self._outputs, len(graph.node) + 2)
        made_in: dict[str, int] = {}
        for node in graph.node:
            stage = max((made_in.get(name, 0) for name in reads(node)), default=0)
            stage += stage % 2 != (node.domain in DOMAINS)
            self._stages[stage].append(node)
            made_in |= dict.fromkeys(node.output, stage)
            self._last_read |= {n: max(stage, self._last_read.get(n, 0)) for n in reads(node)}
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._runners: dict[int, tuple[SourceRunner, Sequence[str]]] = {}

    def __call__(self, feeds: Tensors) -> Tensors:
        values = dict(feeds)
        for stage, nodes in sorted(self._stages.items()):
            if stage % 2:
                for node in nodes:
                    inputs = [
                        values[n] if n in values else ir.from_proto(self._weights[n]).numpy()
                        for n in node.input
                    ]
                    results = DEFINITIONS[node.op_type](*inputs, **attributes(node))
                    values.update(zip(node.output, results, strict=False))
            else:
                if stage not in self._runners:
                    self._runners[stage] = self._runner(stage, values)
                run, names = self._runners[stage]
                values.update(run({name: values[name] for name in names}))
            values = {n: each for n, each in values.items() if self._last_read.get(n, 0) > stage}
        return {name: values[name] for name in self._outputs}

    def _runner(self, stage: int, values: Tensors) -> tuple[SourceRunner, Sequence[str]]:
        """Made at the first run, since the file does not state the types between the stages."""
        nodes = self._stages[stage]
        read = dict.fromkeys(name for node in nodes for name in reads(node))
        types = {n: helper.np_dtype_to_tensor_dtype(values[n].dtype) for n in read if n in values}
        made = (name for node in nodes for name in node.output)
        graph = helper.make_graph(
            nodes,
            f"stage {stage}",
            [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()],
            [onnx.ValueInfoProto(name=n) for n in made if self._last_read.get(n, 0) > stage],
            [self._weights[name] for name in read if name in self._weights],
        )
        model = helper.make_model(
            graph,
            ir_version=max(self._model.ir_version, 4),
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )
        return SourceRunner(model), list(types)
