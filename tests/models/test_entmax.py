"""α-entmax against its limits and its derivatives."""

import torch

from fastsess.nn.functional import entmax


def test_entmax_at_alpha_2_is_sparsemax():
    logits, mask = torch.tensor([1.0, 0.5, -1.0, 9.0]), torch.tensor([True, True, True, False])
    torch.testing.assert_close(entmax(logits, mask, torch.tensor([2.0])), torch.tensor([0.75, 0.25, 0, 0]))


def test_entmax_converges_on_long_rows_at_any_alpha_and_scale():
    torch.manual_seed(0)
    logits = torch.randn(20, 30, 1024).double() * torch.logspace(-3, 3, 30)[:, None]
    totals = entmax(logits, torch.tensor(True), torch.linspace(1, 2, 20)[:, None, None]).sum(2)
    torch.testing.assert_close(totals, torch.ones_like(totals))


def test_entmax_gradients_match_finite_differences():
    torch.manual_seed(0)
    logits, alpha = 2 * torch.randn(4, 6).double(), torch.tensor([[1.01], [1.3], [1.6], [1.95]]).double()
    mask = torch.arange(6) < torch.tensor([[6], [1], [4], [6]])
    assert torch.autograd.gradcheck(entmax, (logits.requires_grad_(), mask, alpha.requires_grad_()))
