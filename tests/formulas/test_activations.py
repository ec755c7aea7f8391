from functools import partial

import pytest
import torch
import torch.nn.functional as F

from torchgd.formulas import activations

IN_TORCH = {
    activations.IDENTITY: torch.clone,
    activations.RELU: F.relu,
    activations.leaky_relu(0.3): partial(F.leaky_relu, negative_slope=0.3),
    activations.TANH: torch.tanh,
    activations.SIGMOID: torch.sigmoid,
    activations.SILU: F.silu,
    activations.GELU: F.gelu,
    activations.GELU_TANH: partial(F.gelu, approximate="tanh"),
}


@pytest.mark.parametrize("activation", IN_TORCH, ids=lambda activation: activation.name)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-14), (torch.float32, 2e-6)])
def test_value_and_slope_are_torchs(activation, dtype, tolerance):
    z = torch.cat([torch.linspace(-9, 9, 200), torch.tensor([0.0, 1e-20, -1e4, 1e4])]).to(dtype).requires_grad_()
    value = IN_TORCH[activation](z)
    (slope,) = torch.autograd.grad(value.sum(), z)
    for formula, expected in ((activation.value, value), (activation.slope, slope)):
        torch.testing.assert_close(
            formula(z.detach(), *activation.parameters), expected, atol=tolerance, rtol=tolerance
        )
