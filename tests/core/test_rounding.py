"""Each model's limit follows its own rounding errors, and real faults still fail."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import graphport
from support.running import cli_json, run_onnx

X = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class Cancelling(nn.Module):
    """It takes a large offset away again, which leaves the rounding errors of that offset."""

    def __init__(self, offset):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 4, 3, bias=False)
        self.offset = offset

    def forward(self, images):
        lifted = self.first(images).tanh() + self.offset
        return self.second(lifted) - self.offset * self.second.weight.sum((1, 2, 3)).view(-1, 1, 1)


def limit_of(bundle):
    detail = next(check.detail for check in bundle.manifest.checks if check.name == "outputs")
    return float(re.search(r"limit (\S+)\)", detail)[1])


def test_a_model_that_amplifies_rounding_passes(out):
    module = Cancelling(300)
    bundle = graphport.convert(module, out, example_inputs=X)
    assert bundle.verified
    assert cli_json("verify", out)["verified"]
    # In float64 both sides are off by more than the usual limit, so it is rounding.
    found, own = run_onnx(bundle.model, X.numpy())["output"], module(X).detach().numpy()
    exact = module.double()(X.double()).detach().numpy()
    errors = [np.abs(side - exact).max() / np.abs(exact).max() for side in (found, own)]
    assert 1e-4 < max(errors) < limit_of(bundle)


def test_a_steady_model_keeps_the_usual_limit(out):
    assert limit_of(graphport.convert(Cancelling(0), out, example_inputs=X)) == 1e-4


@pytest.mark.usefixtures("lab")
def test_a_fault_in_such_a_model_fails_and_is_found(out):
    with pytest.raises(graphport.VerificationError, match=r"first diverge in pass \(fault\)"):
        graphport.convert(Cancelling(300), out, example_inputs=X, fault="swapped_colours")


def test_a_model_that_is_all_rounding_is_not_called_verified(out):
    with pytest.raises(graphport.VerificationError, match="rounding errors alone change"):
        graphport.convert(Cancelling(1e6), out, example_inputs=X)


def test_an_onnx_source_is_measured_too(out, tmp_path):
    source = graphport.convert(Cancelling(300), tmp_path / "first", example_inputs=X).model
    assert graphport.convert(source, out, backend="openvino").verified


class Widening(nn.Module):
    """With ``wrong``, the export aligns the corners, and the source does not."""

    def __init__(self, wrong):
        super().__init__()
        self.wrong = wrong

    def forward(self, x):
        corners = self.wrong and torch.onnx.is_in_onnx_export()
        return nn.functional.interpolate(x, (2, 9421), mode="bilinear", align_corners=corners)


def test_resizing_a_long_side_may_round_its_positions_but_not_move_them(tmp_path):
    x = torch.randn(1, 2, 2, 4711, generator=torch.Generator().manual_seed(0))
    assert graphport.convert(Widening(False).eval(), tmp_path / "right", example_inputs=x).verified
    with pytest.raises(graphport.VerificationError, match="The outputs check failed"):
        graphport.convert(Widening(True).eval(), tmp_path / "wrong", example_inputs=x)
