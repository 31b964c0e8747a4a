"""Scores inside the graph."""

from __future__ import annotations

import onnx

from graphport.graphs import GraphEditor, output_specs
from graphport.plugin import Conversion
from graphport_vision._classification.description import Classifier
from graphport_vision._graph_ops import GraphOps, Symbol
from graphport_vision._names import LOGITS


def attach_scores(graph: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    activation = Classifier.model_validate(conversion.plan.description).activation
    editor = GraphEditor(graph, "scores")
    logits = Symbol(editor, editor[LOGITS])
    if activation == "none":
        scores, kind = logits.op("Identity"), "a"
    else:
        scores, kind = getattr(GraphOps(editor), activation)(logits), activation
    changes = {"name": "scores", "meaning": f"{kind} score for each class of labels.txt"}
    editor.set_outputs([(scores.value, output_specs(graph)[0].model_copy(update=changes))])
    return editor.finish()
