"""What a plugin needs to declare its records and to do its work.

Importing this is cheap: it pulls in neither numpy nor onnx. ``graphport.graphs`` and
``graphport.pipeline`` hold the rest.
"""

from graphport._api.adapter import (
    Adapter as Adapter,
    Case as Case,
    NetworkReference as NetworkReference,
    Observation as Observation,
    Result as Result,
)
from graphport._api.backends import (
    Artifact as Artifact,
    Availability as Availability,
    Backend as Backend,
    Runner as Runner,
    Target as Target,
)
from graphport._api.commands import (
    Argument as Argument,
    Command as Command,
    Executor as Executor,
    HelpShown as HelpShown,
    Job as Job,
    ScriptParser as ScriptParser,
    Shell as Shell,
)
from graphport._api.data import (
    Capabilities as Capabilities,
    Conversion as Conversion,
    FileLayout as FileLayout,
    Model as Model,
    Plan as Plan,
    Source as Source,
    ValidationSet as ValidationSet,
)
from graphport._api.hookspecs import API_VERSION as API_VERSION, hookimpl as hookimpl
from graphport._api.records import (
    CalibrationFormat as CalibrationFormat,
    Claim as Claim,
    Contract as Contract,
    Exporter as Exporter,
    Layer as Layer,
    Lever as Lever,
    Library as Library,
    Loader as Loader,
    Meter as Meter,
    OpsetTooLowError as OpsetTooLowError,
    Pass as Pass,
    Postprocessor as Postprocessor,
    Record as Record,
    Reducer as Reducer,
    Reduction as Reduction,
    Task as Task,
    deferred as deferred,
)
from graphport._api.registry import Plugin as Plugin, Registry as Registry
from graphport._api.stages import (
    Build as Build,
    Cache as Cache,
    CacheSession as CacheSession,
    ConversionJob as ConversionJob,
    Failure as Failure,
    Graph as Graph,
    PrecisionSearch as PrecisionSearch,
    Reporter as Reporter,
    TolerancePolicy as TolerancePolicy,
    Verification as Verification,
    Work as Work,
)
from graphport._bundle.bundle import Verdict as Verdict
from graphport._bundle.destination import Destination as Destination
from graphport._bundle.manifest import (
    Assumption as Assumption,
    Attempt as Attempt,
    Axis as Axis,
    Budget as Budget,
    Candidate as Candidate,
    Check as Check,
    Interface as Interface,
    Manifest as Manifest,
    Measurement as Measurement,
    TensorMap as TensorMap,
    Tensors as Tensors,
    TensorSpec as TensorSpec,
    Tuning as Tuning,
)
from graphport._discovery import (
    find_record as find_record,
    load_plugins as load_plugins,
    open_graph as open_graph,
)
from graphport._options import (
    ConvertOptions as ConvertOptions,
    Extent as Extent,
    Options as Options,
    Request as Request,
    SourceOptions as SourceOptions,
    flag as flag,
    option as option,
    user_path as user_path,
)
from graphport._predictor import (
    OpenBundle as OpenBundle,
    Session as Session,
    open_bundle as open_bundle,
    stacked as stacked,
)
from graphport._support.atomic import (
    move_into_place as move_into_place,
    scratch_folder as scratch_folder,
    workspace as workspace,
    write_files as write_files,
)
from graphport._support.files import (
    depends_on as depends_on,
    is_litter as is_litter,
    limit_tensors as limit_tensors,
    read_arrays as read_arrays,
    read_json as read_json,
    read_text as read_text,
    readable as readable,
    refuse_failed_download as refuse_failed_download,
    sha256 as sha256,
    watch_inputs as watch_inputs,
)
from graphport._support.install import (
    install_line as install_line,
    pip_line as pip_line,
    shell_line as shell_line,
)
from graphport._support.messages import (
    GraphportError as GraphportError,
    RequestError as RequestError,
    UnavailableError as UnavailableError,
    brief as brief,
    collect_notes as collect_notes,
    explain as explain,
    note as note,
    stage as stage,
    track as track,
)
from graphport._support.process import (
    run_in_python as run_in_python,
    run_isolated as run_isolated,
    run_program as run_program,
    serve_in_python as serve_in_python,
)
from graphport._support.threads import (
    in_parallel as in_parallel,
    threads_per_call as threads_per_call,
)

__all__ = [name for name in dir() if not name.startswith("_")]
