"""What stored samples call a network's inputs."""

from __future__ import annotations

from collections.abc import Sequence

from graphport.plugin import TensorSpec

IMAGE_GROUP = "input"


def stored_names(inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """mmdeploy calls the image ``input``, whatever its name. Other inputs keep theirs."""
    names = {spec.name: spec.name for spec in inputs}
    if IMAGE_GROUP not in names:
        image = next((spec for spec in inputs if len(spec.shape) == 4), inputs[0])
        names[image.name] = IMAGE_GROUP
    return names


def network_names(stored: Sequence[str], inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """The way back, which also takes the network's own names."""
    back = {theirs: ours for ours, theirs in stored_names(inputs).items() if ours not in stored}
    return {name: back.get(name, name) for name in stored}
