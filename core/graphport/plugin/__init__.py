"""All that a plugin needs from the core, apart from the ONNX helpers in ``graphport.graphs``.

Importing this is cheap: it pulls in neither numpy nor onnx.
"""

from graphport._errors import GraphportError, RequestError, UnavailableError, brief
from graphport._install import install_line
from graphport._progress import note, track
from graphport._text import read_json, read_text
from graphport.plugin import _calibration, _precision
from graphport.plugin._adapter import Adapter, Case, NetworkReference, Observation, Result
from graphport.plugin._calibration import *  # noqa: F403
from graphport.plugin._data import (
    Axis,
    Capabilities,
    Check,
    Conversion,
    FileLayout,
    Model,
    Plan,
    Source,
    Tensors,
    TensorSpec,
)
from graphport.plugin._hookspecs import API_VERSION, hookimpl
from graphport.plugin._options import Extent, Options, Request, option
from graphport.plugin._precision import *  # noqa: F403
from graphport.plugin._records import (
    Artifact,
    Availability,
    Backend,
    Claim,
    Command,
    Contract,
    Exporter,
    Library,
    Loader,
    OpsetTooLowError,
    Pass,
    Postprocessor,
    Runner,
    Shell,
    Task,
    deferred,
)
from graphport.plugin._script import ScriptParser, find_record, open_graph

__all__ = [
    "API_VERSION",
    "Adapter",
    "Artifact",
    "Availability",
    "Axis",
    "Backend",
    "Capabilities",
    "Case",
    "Check",
    "Claim",
    "Command",
    "Contract",
    "Conversion",
    "Exporter",
    "Extent",
    "FileLayout",
    "GraphportError",
    "Library",
    "Loader",
    "Model",
    "NetworkReference",
    "Observation",
    "OpsetTooLowError",
    "Options",
    "Pass",
    "Plan",
    "Postprocessor",
    "Request",
    "RequestError",
    "Result",
    "Runner",
    "ScriptParser",
    "Shell",
    "Source",
    "Task",
    "TensorSpec",
    "Tensors",
    "UnavailableError",
    "brief",
    "deferred",
    "find_record",
    "hookimpl",
    "install_line",
    "note",
    "open_graph",
    "option",
    "read_json",
    "read_text",
    "track",
]
__all__ += _calibration.__all__
__all__ += _precision.__all__
