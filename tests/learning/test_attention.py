import pytest
import torch
from torch.nn.functional import pad

from simherd.networks import attention


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_few_rows_are_attended_to_as_many_are(rows):
    generator = torch.Generator().manual_seed(0)
    layer = attention.SelfAttention(16, generator)
    embedded = torch.randn(20, rows, 16, generator=generator).requires_grad_()
    valid = torch.rand(20, rows, generator=generator) < 0.6
    valid[0] = False
    weights = torch.randn(20, 16, generator=generator)

    def outputs_and_gradients(padding):
        mixed = layer.attend(pad(embedded, (0, 0, 0, padding)), pad(valid, (0, padding)))
        return mixed, torch.autograd.grad((mixed * weights).sum(), [embedded, *layer.parameters()])

    torch.testing.assert_close(outputs_and_gradients(padding=0), outputs_and_gradients(padding=20))
