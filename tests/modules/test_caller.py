"""Converting a module in the middle of its training changes neither it nor the process."""

import copy
from contextlib import nullcontext

import onnx
import pytest
import torch
from torch import nn

import graphport
from support.process_state import changes, snapshot


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("mode", "fails"),
    [(nullcontext, False), (torch.no_grad, True), (lambda: torch.autocast("cpu"), False)],
)
def test_the_module_and_the_process_stay_as_they_are(mode, fails, out):
    last = Branching() if fails else nn.Dropout()
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU().eval(), last)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] + 0 * torch.rand(1))
    example = torch.rand(2, 3, 8, 8)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)  # which imports torch._dynamo
    module(example).sum().backward()
    optimizer.step()
    weights, gradient = copy.deepcopy(module.state_dict()), module[0].weight.grad.clone()

    with mode(), pytest.raises(graphport.VerificationError) if fails else nullcontext():
        before = snapshot()
        try:
            assert graphport.convert(module, out, example_inputs=example).verified
        finally:
            assert changes(before) == []
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(module[0].weight.grad, gradient)
    assert [layer.training for layer in module] == [True, True, False, True]
    assert all(weight.requires_grad for weight in module.parameters())


def test_the_callers_own_symbolic_function_is_kept(out):
    class Halving(nn.Module):
        def forward(self, x):
            return x // 2

    def marked(graph, left, right):
        return graph.op("Max", left, right)

    example, file = torch.rand(2, 3), out.with_name("own.onnx")
    torch.onnx.register_custom_op_symbolic("aten::floor_divide", marked, 17)
    try:
        assert graphport.convert(Halving(), out, example_inputs=example, opset=17).verified
        torch.onnx.export(Halving(), example, file, opset_version=17, dynamo=False)
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::floor_divide", 17)
    assert "Max" in [node.op_type for node in onnx.load(file).graph.node]
