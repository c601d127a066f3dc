import pytest
import torch

from simherd.learning import attention


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_few_rows_are_attended_to_as_many_are(rows, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    layer = attention.SelfAttention(16, generator)
    embedded = torch.randn(20, rows, 16, generator=generator).requires_grad_()
    real = torch.rand(20, rows, generator=generator) < 0.6
    real[0] = False
    weights = torch.randn(20, 16, generator=generator)

    def outputs_and_gradients():
        mixed = layer.attend(embedded, real)
        return mixed, torch.autograd.grad((mixed * weights).sum(), [embedded, *layer.parameters()])

    few = outputs_and_gradients()
    monkeypatch.setattr(attention, "_FEW_ROWS", 0)
    torch.testing.assert_close(few, outputs_and_gradients())
