"""A model's network and image processor, from files that are read as data."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from graphport.plugin import RequestError, Source, brief, read_json
from graphport_torch import read_checkpoint
from graphport_torch.hub import ModelFiles
from graphport_transformers._library import no_downloads

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
#: With these a config would have transformers or timm load code or other files.
_REFUSED = {"auto_map", "custom_pipelines", "checkpoint_path", "pretrained_cfg_overlay"}
_REFUSED |= {"quantization_config"}
_AS_MODULE = (
    "If you trust it, load it in Python, and give the module to "
    "graphport.convert(module, example_inputs=...)."
)


@dataclass(frozen=True)
class Pretrained:
    #: What messages call it.
    name: str
    files: ModelFiles
    network: Any
    processor: Any
    read: tuple[Path, ...]
    #: A sentence for the manifest.
    loaded: str

    @property
    def labels(self) -> tuple[str, ...]:
        names = self.network.config.id2label
        if set(names) != set(range(len(names))):
            raise RequestError(
                f"The classes of {self.name} are not numbered from 0 to {len(names) - 1}.",
                "Correct id2label in config.json. Each key is the place of one output.",
            )
        return tuple(str(names[label]) for label in range(len(names)))


def read_config(source: Source) -> tuple[ModelFiles, Path, dict[str, Any]]:
    files = ModelFiles(source.path or source.text)
    path = files.find("config.json")
    config = read_json(path) if path else None
    if not (path and isinstance(config, dict) and "model_type" in config):
        raise RequestError(
            f"{source.text} is no model of transformers: it has no config.json with a model_type.",
            "Give a folder that save_pretrained wrote. For a timm model, give hf-hub:OWNER/NAME.",
        )
    return files, path, _checked(config, path)


def _checked(config: Any, path: Path) -> Any:
    """Without the choice of an attention kernel, which can name code on the hub."""
    if not isinstance(config, dict):
        return config
    for key in sorted(key for key in _REFUSED if config.get(key)):
        why = "is quantized already" if key == "quantization_config" else "needs code of its own"
        raise RequestError(
            f"The model {why}: {path} has {key}. graphport runs no such code.", _AS_MODULE
        )
    # timm and transformers would read that backbone's own config, which nobody has checked.
    name = config.get("backbone")
    if isinstance(name, str) and name and (":" in name or os.path.isdir(name)):  # noqa: PTH112
        raise RequestError(
            f"{path} takes its backbone from {name}, which is outside the model's folder.",
            _AS_MODULE,
        )
    return {k: _checked(v, path) for k, v in config.items() if "_implementation" not in k}


def network_class(config: Mapping[str, Any], path: Path) -> Any:
    name = str(next(iter(config.get("architectures") or ()), ""))
    kind = getattr(transformers, name, None) if name[:1].isupper() else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise RequestError(
            f"transformers {transformers.__version__} has no architecture {name!r}.",
            f"Upgrade transformers, or check `architectures` in {path}.",
        )
    return kind


def load(
    source: Source, kind: Any, files: ModelFiles, path: Path, config: dict[str, Any]
) -> Pretrained:
    settings = files.find("preprocessor_config.json", "processor_config.json")
    if settings is None:
        raise RequestError(
            f"{source.text} has no preprocessor_config.json, so its pre-processing is not known.",
            "Save the model's image processor into the same folder, with save_pretrained.",
        )
    _checked(read_json(settings), settings)
    shards = _weight_files(files, source.text)
    weights = dict(pair for shard in shards for pair in _tensors(shard))
    try:
        with no_downloads():
            processor = transformers.AutoImageProcessor.from_pretrained(
                settings.parent, backend="pil", local_files_only=True, trust_remote_code=False
            )
            network, report = kind.from_pretrained(
                None,
                config=kind.config_class.from_dict(config),
                state_dict=weights,
                dtype=torch.float32,
                attn_implementation="eager",
                ignore_mismatched_sizes=True,  # so that they are reported
                output_loading_info=True,
            )
    except MemoryError:
        raise
    except Exception as error:
        raise RequestError(
            f"transformers cannot build {source.text}. {brief(error)}",
            f"Check {path} and {settings.name}.",
        ) from error
    loaded = _require_fit(network, report, shards[0], len(weights))
    return Pretrained(
        source.text, files, network.eval(), processor, (*shards, path, settings), loaded
    )


def _weight_files(files: ModelFiles, name: str) -> list[Path]:
    found = files.find(*(each + ending for each in _WEIGHTS for ending in ("", ".index.json")))
    if found is None:
        raise RequestError(f"{name} has no weights.", f"It needs {' or '.join(_WEIGHTS)}.")
    if found.suffix != ".json":
        return [found]
    shards = []
    for shard in sorted(set(map(str, read_json(found).get("weight_map", {}).values()))):
        if not (path := files.find(shard) if Path(shard).name == shard else None):
            raise RequestError(
                f"{found} names {shard}, which is not beside it.", "Copy the model again."
            )
        shards.append(path)
    return shards


def _tensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for key, array in read_checkpoint(path).weights.items():
        values = np.array(array, array.dtype if array.dtype.kind in "biu" else np.float32)
        if np.isnan(values).any():
            raise RequestError(
                f"{path} holds NaN in {key}.", "Training diverged. Use another checkpoint."
            )
        yield key, torch.from_numpy(values)


def _require_fit(network: Any, report: Mapping[str, Any], path: Path, count: int) -> str:
    """transformers fills in what is missing with random numbers."""
    missing = set(report["missing_keys"])
    if missing and all(key.startswith("pooler.") for key in missing):
        network.pooler, missing = None, set()
    left = [key for key in report["unexpected_keys"] if not key.endswith("num_batches_tracked")]
    problems = {
        "of another shape": [each[0] for each in report["mismatched_keys"]],
        "missing from the checkpoint": missing,
        "not in the network": [key for key in left if ".pooler." not in f".{key}"],
    }
    if lines := [
        f"  {len(keys)} {what}: {', '.join(sorted(keys)[:5])}"
        for what, keys in problems.items()
        if keys
    ]:
        raise RequestError(
            "\n".join([f"The weights in {path} do not fit the network.", *lines]),
            "Check that config.json is the one that these weights were trained with.",
        )
    return f"{count} tensors loaded, none missing"
