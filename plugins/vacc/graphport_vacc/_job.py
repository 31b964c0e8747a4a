"""A folder with all that ``vamc compile`` reads. Its paths are relative, so it can be moved.

It is not known whether vamc follows them from the config or from the current folder, so the two
are always made the same.
"""

from __future__ import annotations

import json
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np
import onnx
import yaml

from graphport.graphs import input_specs
from graphport.plugin import (
    Artifact,
    CalibrationFormat,
    Request,
    RequestError,
    Tensors,
    TensorSpec,
    find_record,
    note,
)
from graphport_vacc._options import CompilerOptions, QuantizerOptions

CONFIG, LOG, SCRIPT = "vamc.yaml", "vamc.log", "compile.sh"
SUFFIXES = (".so", ".json", ".params")
_MODEL, _SAMPLES, _WORKSPACE, _VAMC_STEM = "model.onnx", "calibration", "deploy_weights", "mod"
_FRONTEND_TYPES = {"float32": "fp32", "int64": "int64"}
_FIND_SAMPLES = f"""\
# The calibration samples are private, and lie beside the bundle. An argument names another folder.
samples=${{1:+$(CDPATH='' cd -- "$1" && pwd)}}
cd "$(dirname "$0")"
samples=${{samples:-$(cd .. && pwd)-private/{_SAMPLES}}}
if [ -L {_SAMPLES} ]; then rm {_SAMPLES}; fi
if [ ! -d {_SAMPLES} ]; then
  [ -d "$samples" ] || {{ echo "There is no $samples. Run: sh $0 SAMPLES_FOLDER" >&2; exit 2; }}
  ln -s "$samples" {_SAMPLES}
  trap 'rm {_SAMPLES}' EXIT
fi"""


@dataclass(frozen=True)
class Job:
    folder: Path
    #: vamc's name for the build, which is that of the folder of its files.
    name: str
    #: What those files are to be called.
    stem: str
    samples: int

    @property
    def made(self) -> str:
        """The prefix of the files that vamc makes, from the job's folder."""
        return f"{_WORKSPACE}/{self.name}/{_VAMC_STEM}"


def write_job(
    folder: Path, artifact: Artifact, request: Request, private: Path | None = None
) -> Job:
    """Fill a folder for vamc. The calibration samples go into ``private``, if that is given."""
    options = request.read(CompilerOptions)
    graph = onnx.load(artifact.model)
    inputs = input_specs(graph)
    samples = _Batches(artifact.calibration, inputs) if artifact.precision == "int8" else None
    name = f"{options.vacc_name or 'model'}-{artifact.precision}"
    job = Job(folder, name, options.vacc_name or _VAMC_STEM, len(samples or ()))
    config = _config(job, inputs, artifact.precision, request)

    folder.mkdir(exist_ok=True)
    shutil.copyfile(artifact.model, folder / _MODEL)
    text = yaml.safe_dump(config, sort_keys=False, default_flow_style=None, allow_unicode=True)
    (folder / CONFIG).write_text(text, encoding="utf-8", newline="\n")
    if options.vacc_vdsp:
        _write_vdsp(folder, options.vacc_vdsp, graph)
    if samples:
        (home := private or folder).mkdir(exist_ok=True)
        find_record(CalibrationFormat, "vacc-npz").write(home / _SAMPLES, samples, inputs)
    return job


def write_script(job: Job) -> None:
    """What the backend does after writing the job, for a machine without graphport."""
    made, final = (shlex.quote(each) for each in (job.made, f"{job.name}/{job.stem}"))
    build, name = shlex.quote(f"{_WORKSPACE}/{job.name}"), shlex.quote(job.name)
    rename = f"mv {name}/{_VAMC_STEM}$suffix {final}$suffix"
    lines = [
        "#!/bin/sh",
        "# Compiles this folder's model. It needs vamc, from Vastai's SDK, on the PATH.",
        "set -eu",
        *([_FIND_SAMPLES] if job.samples else ['cd "$(dirname "$0")"']),
        f"rm -rf {build}",
        f"vamc compile {CONFIG} >{LOG} 2>&1 || {{ tail -n 20 {LOG} >&2; exit 1; }}",
        f"for suffix in {' '.join(SUFFIXES)}; do",
        f'  [ -s {made}$suffix ] || {{ echo "vamc made no $suffix file: see {LOG}" >&2; exit 1; }}',
        "done",
        f"rm -rf {name}",
        f"mv {build} {name}",
        *([f"for suffix in {' '.join(SUFFIXES)}; do {rename}; done"] * (job.stem != _VAMC_STEM)),
        f"echo Compiled: {final}",
    ]
    script = job.folder / SCRIPT
    script.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")
    script.chmod(script.stat().st_mode | 0o111)


def _config(
    job: Job, inputs: Sequence[TensorSpec], precision: str, request: Request
) -> dict[str, Any]:
    options = request.read(CompilerOptions)
    types = {spec.dtype for spec in inputs}
    if len(types) > 1 or not types <= set(_FRONTEND_TYPES):
        raise RequestError(
            f"vamc's config has one type for all inputs, float32 or int64, and the model takes "
            f"{'; '.join(map(str, inputs))}.",
            "Export the model with inputs of one such type.",
        )
    sections: dict[str, dict[str, Any]] = {
        "compile": {
            "cluster_mode": options.vacc_cluster_mode,
            "data_transport_mode": options.vacc_transport_mode,
        }
    }
    if precision == "int8":
        sections["quantize"] = _quantize(request.read(QuantizerOptions))
    elif ignored := [name for name in QuantizerOptions.model_fields if name in request.given]:
        raise _for_int8_only(f"--{ignored[0].replace('_', '-')}")
    for setting in options.vacc_set:
        place, _, value = setting.partition("=")
        section, key = place.split(".")
        if section not in sections:
            raise _for_int8_only(f"--vacc-set {place}")
        sections[section][key] = _value(setting, value)
    dataset = {
        "type": "tvm",
        "path": f"./{_SAMPLES}",
        "sampler": {"suffix": "npz", "get_data_num": job.samples},
    }
    return {
        "name": job.name,
        "frontend": {
            "checkpoint": f"./{_MODEL}",
            "shape": {spec.name: list(spec.shape) for spec in inputs},
            "type": "onnx",
            "dtype": _FRONTEND_TYPES[types.pop()],
        },
        "backend": {"type": "tvm_vacc", "dtype": precision, **sections},
        **({"dataset": dataset} if job.samples else {}),
        "workspace": {"path": f"./{_WORKSPACE}/"},
    }


def _quantize(options: QuantizerOptions) -> dict[str, Any]:
    rarer = {
        "weight_scale": options.vacc_weight_scale,
        "skip_conv_layers": list(options.vacc_skip_conv),
    }
    return {
        "calibrate_mode": options.vacc_calibrate_mode,
        "quantize_per_channel": options.vacc_per_channel,
        **{key: value for key, value in rarer.items() if value},
    }


def _value(setting: str, text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise RequestError(
            f"--vacc-set cannot be {setting!r}.", "Give a number, a word, or a list such as [1, 2]."
        ) from error


def _for_int8_only(what: str) -> RequestError:
    return RequestError(f"{what} is for INT8.", "Leave it out, or give --precision int8.")


class _Batches(Sequence[Tensors]):
    """The samples under the graph's names, and as many to a file as its batch takes."""

    def __init__(self, samples: Sequence[Tensors], inputs: Sequence[TensorSpec]) -> None:
        self._samples = samples
        self._inputs = inputs
        first = next(iter(samples[0].values()))
        self._size = int(inputs[0].shape[0]) // len(first) if first.ndim else 1

    def __len__(self) -> int:
        return -(-len(self._samples) // self._size)

    @overload
    def __getitem__(self, index: int) -> Tensors: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Tensors]: ...

    def __getitem__(self, index: int | slice) -> Tensors | Sequence[Tensors]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        places = range(chosen * self._size, (chosen + 1) * self._size)
        rows = [self._samples[place % len(self._samples)].values() for place in places]
        return {
            spec.name: np.concatenate(arrays) if self._size > 1 else arrays[0]
            for spec, arrays in zip(self._inputs, zip(*rows, strict=True), strict=True)
        }


VDSP = "vdsp_param_info.json"
_SAME_BITS = 2


def _write_vdsp(folder: Path, parameters: Mapping[str, float], graph: onnx.ModelProto) -> None:
    """Write mmdeploy's settings for pre-processing on the card, with the model's mean and std."""
    parameters = dict(parameters)
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    rule = json.loads(metadata["graphport"])["description"].get("preprocess")
    for kind in ("mean", "std") if rule and rule["color_order"] != "grey" else ():
        keys = [f"{kind}{colour}" for colour in rule["color_order"].lower()]
        # The values are the bit patterns of float16, whose neighbours differ by 1.
        right = np.array(rule[kind], np.float16).view(np.uint16).tolist()
        wrong = {
            key: bits
            for key, bits in zip(keys, right, strict=True)
            if key in parameters and abs(parameters[key] - bits) > _SAME_BITS
        }
        if wrong:
            parameters |= wrong
            note(f"vdsp_params_info has another {kind}. {VDSP} gets the model's, {rule[kind]}.")
    (folder / VDSP).write_text(json.dumps(parameters, indent=2) + "\n", encoding="utf-8")
