"""Every combination of the options that shape a graph. Run by `nox -s matrix`."""

import pytest

import graphport


@pytest.mark.parametrize("opset", [11, 13, 20])
@pytest.mark.parametrize("embed_preprocess", [False, True])
@pytest.mark.parametrize("outputs", ["raw", "decoded", "final"])
@pytest.mark.parametrize("batch", ["1", "3", "1..8", "dynamic"])
@pytest.mark.parametrize("size", ["96", "70x101", "64x96..128x160"])
def test_it_is_verified(checkpoint, out, size, batch, outputs, embed_preprocess, opset):
    options = {
        "size": size,
        "batch": batch,
        "outputs": outputs,
        "embed_preprocess": embed_preprocess,
    }
    assert graphport.convert(checkpoint, out, opset=opset, max_detections=50, **options).verified
