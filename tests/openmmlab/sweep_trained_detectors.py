"""Each trained detector with a fixed and a free batch: `nox -s trained`."""

import pytest

from openmmlab.trained import AP, assert_same_ap, convert_and_compare
from support import needs_shared


@needs_shared
@pytest.mark.parametrize("batch", [1, "dynamic"])
@pytest.mark.parametrize("name", AP)
def test_the_codebases_detections_and_ap(name, batch, out):
    assert_same_ap(name, convert_and_compare(name, out, batch=batch))
